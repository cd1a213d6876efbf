//! A kernel whose types, constants and options are fixed: what Triton calls compiled.
//!
//! Our machine code also depends on the target and on guards, so it is still made for each kind of launch.

use std::ffi::CStr;
use std::iter;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use smalti_ir::Func;
use smalti_runtime::{Kernel, Stream, Target, catch_panics, sample_launch};

use crate::compiled::Code;
use crate::errors::{about, runtime_error, source_error};
use crate::fastcall::{self, Call};
use crate::host::{PythonHost, Read};
use crate::launch;
use crate::options::Settings;
use crate::specialize::Specialized;
use crate::tokens::{self, Objects, Token, take_argument};
use crate::values::{Values, count_values};

/// The name of each parameter, and whether it is a `constexpr`.
type Parameters = Vec<(String, bool)>;

/// All that a program is, but for its tile IR.
pub struct Interface {
    pub parameters: Parameters,
    pub tokens: Box<[Token]>,
    pub objects: Arc<Objects>,
    pub settings: Settings,
}

impl Interface {
    fn declared(
        parameters: Parameters,
        declarations: &[Bound<'_, PyAny>],
        options: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let (py, objects) = (options.py(), Arc::new(Objects::new(options.py())));
        if declarations.len() != parameters.len() {
            return Err(PyValueError::new_err("each parameter needs one declaration"));
        }
        let mut specialized = Specialized::new(&objects);
        for ((name, _), declaration) in parameters.iter().zip(declarations) {
            specialized.declare(declaration).map_err(|error| about(py, &format!("parameter `{name}`"), error))?;
        }
        let tokens = specialized.tokens[..].into();
        drop(specialized);
        Ok(Self { parameters, tokens, objects, settings: Settings::from_dict(options)? })
    }

    fn declarations<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let mut tokens = &self.tokens[..];
        self.parameters.iter().map(|_| tokens::declaration(py, &mut tokens, &self.objects)).collect()
    }
}

#[pyclass(frozen, module = "smalti._native")]
pub struct Program {
    pub interface: Interface,
    /// As the front end made it.
    func: Func,
    pub front_end: Duration,
    /// Each with whether it relies on the divisors of the arguments.
    kernels: boxcar::Vec<(bool, Kernel)>,
}

impl Program {
    /// Runs the front end on a `JITFunction`. Also gives the variables that it read.
    pub fn compile(function: &Bound<'_, PyAny>, interface: Interface) -> PyResult<(Self, Vec<Read>)> {
        let (py, began) = (function.py(), Instant::now());
        let mut host = PythonHost::new(
            py,
            smalti_front::Options { warps: Some(interface.settings.back.warps), ..interface.settings.front },
        );
        let handle = host.handle(function);
        let arguments = tokens::decode(py, &interface.tokens, &interface.objects, &mut host)?;
        let mut func = smalti_front::compile(&mut host, handle, &arguments).map_err(|error| source_error(&error))?;
        if function.getattr("_repr")?.is_truthy()? {
            func.name = function.call_method1("_name_for", (interface.declarations(py)?,))?.extract()?;
        }
        Ok((Self::new(interface, func, began.elapsed())?, host.into_reads()))
    }

    fn new(interface: Interface, func: Func, front_end: Duration) -> PyResult<Self> {
        if interface.tokens.iter().filter(|token| matches!(token, Token::Value(..))).count() != func.params.len() {
            return Err(PyValueError::new_err("the tile IR does not have a parameter for each run-time value"));
        }
        Ok(Self { interface, func, front_end, kernels: boxcar::Vec::new() })
    }

    #[inline(always)]
    pub fn kernel(&self, py: Python<'_>, target: Target, divisible: bool) -> PyResult<&Kernel> {
        match crate::find(&self.kernels, |(relies, kernel)| *relies == divisible && kernel.target() == target) {
            Some((_, kernel)) => Ok(kernel),
            None => py.detach(|| self.optimize(target, divisible)).map_err(runtime_error),
        }
    }

    #[cold]
    fn optimize(&self, target: Target, divisible: bool) -> smalti_runtime::Result<&Kernel> {
        let (mut func, settings) = (self.func.clone(), &self.interface.settings);
        if !divisible {
            func.params.iter_mut().for_each(|param| param.divisor = 1);
        }
        let kernel = Kernel::new(func, target, settings.back.clone())?.with_driver_options(settings.driver)?;
        Ok(&self.kernels[self.kernels.push((divisible, kernel))].1)
    }

    /// The parameters through which `kernel`, which is one of this program's, may write.
    pub fn written(&self, kernel: &Kernel) -> Vec<String> {
        let mut tokens = &self.interface.tokens[..];
        let owners =
            self.interface.parameters.iter().flat_map(|(name, _)| iter::repeat_n(name, count_values(&mut tokens)));
        owners.enumerate().filter(|(index, _)| kernel.writes(*index)).map(|(_, name)| name.clone()).collect()
    }

    /// `arguments` are one for each parameter, or for each that is not a `constexpr`.
    fn launch(
        &self,
        py: Python<'_>,
        grid: [u32; 3],
        stream: Option<Stream>,
        arguments: &[Bound<'_, PyAny>],
    ) -> PyResult<()> {
        let (parameters, mut tokens) = (&self.interface.parameters, &self.interface.tokens[..]);
        let has_constexprs = arguments.len() == parameters.len();
        if !has_constexprs && arguments.len() != parameters.iter().filter(|(_, is_constexpr)| !is_constexpr).count() {
            let (name, count, given) = (&self.func.name, parameters.len(), arguments.len());
            return Err(PyTypeError::new_err(format!("{name}() takes {count} arguments but {given} were given")));
        }
        let (mut values, mut divisible, mut next) = (Values::default(), true, 0);
        for (name, is_constexpr) in parameters {
            if *is_constexpr {
                take_argument(&mut tokens);
            } else {
                let subject = || format!("argument `{name}` of {}()", self.func.name);
                divisible &= values
                    .conform(&mut tokens, name, &arguments[next])
                    .map_err(|error| about(py, &subject(), error))?;
            }
            next += usize::from(has_constexprs || !is_constexpr);
        }
        if values.bits.len() != self.func.params.len() {
            return Err(PyValueError::new_err("the signature gives a run-time type to a constexpr parameter"));
        }
        let destination = launch::destination(py, &values.pointers)?;
        let kernel = self.kernel(py, destination.target, divisible)?;
        launch::run(py, kernel, grid, &values, &destination, stream).map(drop)
    }
}

#[pymethods]
impl Program {
    /// `source` is a `JITFunction`, or tile IR as text.
    #[new]
    fn declared(
        source: &Bound<'_, PyAny>,
        parameters: Parameters,
        declarations: Vec<Bound<'_, PyAny>>,
        options: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let work = || {
            let interface = Interface::declared(parameters, &declarations, options)?;
            let Ok(text) = source.extract::<&str>() else { return Ok(Self::compile(source, interface)?.0) };
            let func = smalti_ir::parse(text).map_err(|error| PyValueError::new_err(error.to_string()))?;
            Self::new(interface, func, Duration::ZERO)
        };
        catch_panics(work).map_err(runtime_error)?
    }

    /// It is pickled as its tile IR, since the function and its globals may not survive.
    fn __getnewargs__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let text = format!("{:#}", self.func);
        (text, self.interface.parameters.clone(), self.declarations(py)?, self.options(py)?).into_pyobject(py)
    }

    #[getter]
    fn name(&self) -> &str {
        &self.func.name
    }

    /// Its tile IR, before optimisation and without source lines.
    #[getter]
    fn text(&self) -> String {
        self.func.to_string()
    }

    #[getter]
    fn declarations<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.interface.declarations(py)
    }

    #[getter]
    fn options<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.interface.settings.to_dict(py)
    }

    /// Compiles for a likely launch on `target`.
    fn sample(&self, py: Python<'_>, target: &str) -> PyResult<Code> {
        let kernel = self.kernel(py, target.parse().map_err(runtime_error)?, true)?;
        let variant = py.detach(|| kernel.variant(&sample_launch(&self.func))).map_err(runtime_error)?;
        Code::new(py, self, kernel, variant)
    }

    /// `CompiledKernel.run`.
    #[getter]
    fn run<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        fastcall::bind::<Run>(this)
    }
}

struct Run;

impl fastcall::Function for Run {
    const NAME: &'static CStr = c"run";

    fn call<'py>(program: &Bound<'py, PyAny>, call: Call<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
        let py = program.py();
        let ([x, y, z, stream, _function, _packed, metadata, enter, exit, arguments @ ..], []) =
            (call.positional, call.named)
        else {
            return Err(PyTypeError::new_err(
                "run() takes three sizes, a stream, a function, two kinds of metadata and two hooks, and then the \
                 kernel's arguments, all by position",
            ));
        };
        let grid = [launch::size(x)?, launch::size(y)?, launch::size(z)?];
        let stream = stream.extract::<Option<usize>>().map_err(|error| about(py, "the stream", error))?.map(Stream);
        let tell = |hook: &Bound<'py, PyAny>| {
            if metadata.is_none() || hook.is_none() { Ok(()) } else { hook.call1((metadata,)).map(drop) }
        };
        tell(enter)?;
        program.cast::<Program>()?.get().launch(py, grid, stream, arguments)?;
        tell(exit).map(|()| py.None().into_bound(py))
    }
}
