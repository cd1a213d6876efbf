//! The front end's view of live Python objects.

use pyo3::exceptions::{PyAttributeError, PyOverflowError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyFunction, PyInt, PyList, PyModule, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use smalti_front::{Class, Constant, DType, Handle, Host, Options, Source};

/// How deeply tuples may nest in a constant. A list can hold itself.
const MAX_NESTING: usize = 32;

/// Serves one compilation: convert the kernel with [`Self::handle`] and its constexpr arguments with
/// [`Self::constant`], compile, then keep [`Self::into_reads`] beside the result.
pub struct PythonHost<'py> {
    py: Python<'py>,
    options: Options,
    objects: Vec<Bound<'py, PyAny>>,
    reads: Vec<Read>,
}

/// A variable that a compilation depended on: a global, a closure's variable, or an attribute of a module or object.
pub struct Read {
    place: Place,
    name: Py<PyString>,
    value: Py<PyAny>,
}

enum Place {
    Dict(Py<PyDict>),
    Cell(Py<PyAny>),
    Attribute(Py<PyAny>),
}

impl Read {
    /// Whether the variable still holds the same object. If not, the kernel has to be compiled again.
    pub fn is_current(&self, py: Python<'_>) -> bool {
        let now = match &self.place {
            Place::Dict(dict) => dict.bind(py).get_item(&self.name).ok().flatten(),
            Place::Cell(cell) => cell.bind(py).getattr(intern!(py, "cell_contents")).ok(),
            Place::Attribute(object) => object.bind(py).getattr(&self.name).ok(),
        };
        // A property or a method is a new object on every read.
        let equal = |now: &Bound<'_, PyAny>| {
            matches!(self.place, Place::Attribute(_))
                && now.get_type().is(self.value.bind(py).get_type())
                && now.eq(&self.value).unwrap_or(false)
        };
        now.is_some_and(|now| now.is(&self.value) || equal(&now))
    }
}

fn is_language(object: &Bound<'_, PyAny>) -> bool {
    let name = object.cast::<pyo3::types::PyModule>().ok().and_then(|module| module.name().ok());
    name.is_some_and(|name| name.to_string().starts_with("smalti.language"))
}

/// The class of `object`, if that is a named tuple or an aggregate.
pub fn record_class<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let (py, class) = (object.py(), object.get_type().into_any());
    let is_named_tuple = object.is_instance_of::<PyTuple>()
        && class.hasattr(intern!(py, "_fields"))?
        && class.hasattr(intern!(py, "_make"))?;
    Ok((is_named_tuple || class.hasattr(intern!(py, "__smalti_aggregate__"))?).then_some(class))
}

impl<'py> PythonHost<'py> {
    pub fn new(py: Python<'py>, options: Options) -> Self {
        Self { py, options, objects: Vec::new(), reads: Vec::new() }
    }

    pub fn handle(&mut self, object: &Bound<'py, PyAny>) -> Handle {
        let index = self.objects.iter().position(|known| known.is(object)).unwrap_or_else(|| {
            self.objects.push(object.clone());
            self.objects.len() - 1
        });
        Handle(index as u32)
    }

    /// Converts a constexpr argument. Handles in the result belong to this host.
    pub fn constant(&mut self, object: &Bound<'py, PyAny>) -> PyResult<Constant> {
        self.convert(object, MAX_NESTING)
    }

    /// Each variable that the compilation read, once.
    pub fn into_reads(self) -> Vec<Read> {
        self.reads
    }

    fn convert(&mut self, object: &Bound<'py, PyAny>, nesting: usize) -> PyResult<Constant> {
        let py = self.py;
        let nesting = nesting
            .checked_sub(1)
            .ok_or_else(|| PyValueError::new_err(format!("a constant's tuples may nest at most {MAX_NESTING} deep")))?;
        if object.is_none() {
            return Ok(Constant::None);
        } else if let Ok(flag) = object.cast::<PyBool>() {
            return Ok(Constant::Bool(flag.is_true()));
        } else if object.is_instance_of::<PyInt>() {
            let too_large = |_| PyOverflowError::new_err("an integer constant must fit in 128 bits");
            return object.extract().map(Constant::Int).map_err(too_large);
        } else if let Ok(float) = object.cast::<PyFloat>() {
            return Ok(Constant::Float(float.value()));
        } else if object.is_instance_of::<PyString>() {
            return object.extract().map(Constant::Str);
        } else if let Some(class) = record_class(object)? {
            let fields = class.getattr(intern!(py, "_fields"))?.extract::<Vec<String>>()?;
            let values =
                fields.iter().map(|field| self.convert(&object.getattr(field)?, nesting)).collect::<PyResult<_>>()?;
            return Ok(Constant::Record(self.handle(&class), values));
        } else if object.is_instance_of::<PyTuple>() || object.is_instance_of::<PyList>() {
            let items = object.try_iter()?.map(|item| self.convert(&item?, nesting));
            return items.collect::<PyResult<_>>().map(Constant::Tuple);
        } else if let Ok(module) = object.cast::<PyModule>() {
            let name = module.name().map(|name| name.to_string()).unwrap_or_default();
            let path = language_path(&name).map(str::to_owned);
            return Ok(path.map_or_else(|| Constant::Object(self.handle(object)), Constant::Language));
        }

        let class = object.get_type();
        let home = class.module().map(|name| name.to_string()).unwrap_or_default();
        if language_path(&home).is_some() {
            match class.name()?.to_string().as_str() {
                "constexpr" => return self.convert(&object.getattr(intern!(py, "value"))?, nesting),
                "dtype" | "pointer_type" => {
                    if let Ok(dtype) = object.getattr(intern!(py, "name"))?.extract::<String>()?.parse() {
                        return Ok(Constant::DType(dtype));
                    }
                }
                _ => {}
            }
        }
        if home == "numpy" && object.is_instance(&py.import("numpy")?.getattr("generic")?)? {
            return self.convert(&object.call_method0("item")?, nesting);
        }
        if class.hasattr(intern!(py, "__smalti_jit__"))? {
            return Ok(Constant::Function(self.handle(object)));
        }
        let path = object.getattr(intern!(py, "__smalti_builtin__")).and_then(|path| path.extract());
        Ok(path.map_or_else(|_| Constant::Object(self.handle(object)), Constant::Language))
    }

    fn to_python(&self, constant: &Constant) -> PyResult<Bound<'py, PyAny>> {
        let py = self.py;
        match constant {
            Constant::None => Ok(py.None().into_bound(py)),
            Constant::Bool(flag) => flag.into_bound_py_any(py),
            Constant::Int(int) => int.into_bound_py_any(py),
            Constant::Float(float) => float.into_bound_py_any(py),
            Constant::Str(text) => text.into_bound_py_any(py),
            Constant::DType(dtype) => self.dtype_to_python(*dtype),
            Constant::Tuple(items) => {
                let items = items.iter().map(|item| self.to_python(item)).collect::<PyResult<Vec<_>>>()?;
                Ok(PyTuple::new(py, items)?.into_any())
            }
            Constant::Record(class, fields) => {
                let fields = self.to_python(&Constant::Tuple(fields.clone()))?;
                self.object(*class).call_method1(intern!(py, "_make"), (fields,))
            }
            Constant::Language(path) => (path.split('.').filter(|name| !name.is_empty()))
                .try_fold(py.import("smalti.language")?.into_any(), |object, name| object.getattr(name)),
            Constant::Function(handle) | Constant::Object(handle) => Ok(self.object(*handle)),
        }
    }

    fn dtype_to_python(&self, dtype: DType) -> PyResult<Bound<'py, PyAny>> {
        let language = self.py.import("smalti.language")?;
        match dtype.pointee() {
            Some(pointee) => language.call_method1("pointer_type", (self.dtype_to_python(pointee)?,)),
            // The module's own object, so that helpers can compare with `is`.
            None => {
                let name = language.call_method1("dtype", (dtype.to_string(),))?.call_method0("codegen_name")?;
                language.getattr(name.cast::<PyString>()?)
            }
        }
    }

    fn object(&self, handle: Handle) -> Bound<'py, PyAny> {
        self.objects[handle.0 as usize].clone()
    }

    fn record(&mut self, place: Place, name: &str, value: &Bound<'py, PyAny>) {
        let owner = |place: &Place| match place {
            Place::Dict(dict) => dict.as_ptr(),
            Place::Cell(object) | Place::Attribute(object) => object.as_ptr(),
        };
        let name = PyString::intern(self.py, name).unbind();
        if !self.reads.iter().any(|read| read.name.is(&name) && owner(&read.place) == owner(&place)) {
            self.reads.push(Read { place, name, value: value.clone().unbind() });
        }
    }

    /// Converts a variable's value. A launch notices only rebinding, so the value must not be able to change.
    fn read(&mut self, place: Place, name: &str, value: &Bound<'py, PyAny>) -> PyResult<Option<Constant>> {
        if value.is_instance_of::<PyList>() || value.is_instance_of::<PyDict>() {
            return Err(PyValueError::new_err(format!(
                "`{name}` is a {}, which could change behind a compiled kernel; make it a tuple or a tl.constexpr",
                value.get_type().name()?
            )));
        }
        self.record(place, name, value);
        self.constant(value).map(Some)
    }

    /// Asks a function of `language._python` about an object.
    fn inspect(&self, question: &str, object: Handle) -> PyResult<Bound<'py, PyAny>> {
        self.py.import("smalti.language._python")?.call_method1(question, (self.object(object),))
    }

    /// A jit function, or a compilable one made to look like it.
    fn function(&self, function: Handle) -> PyResult<Bound<'py, PyAny>> {
        let object = self.object(function);
        if object.is_instance_of::<PyFunction>() { self.inspect("as_jit_function", function) } else { Ok(object) }
    }

    fn try_source(&mut self, function: Handle) -> PyResult<Source> {
        let function = self.function(function)?;
        Ok(Source {
            text: function.getattr("src")?.extract()?,
            file: function.getattr("file_name")?.extract()?,
            first_line: function.getattr("starting_line_number")?.extract()?,
        })
    }

    fn try_global(&mut self, function: Handle, name: &str) -> PyResult<Option<Constant>> {
        let (py, function) = (self.py, self.function(function)?);
        let inner = function.getattr(intern!(py, "fn"))?;
        let cells = inner.getattr(intern!(py, "__closure__"))?;
        if !cells.is_none() {
            let names: Vec<String> = inner.getattr("__code__")?.getattr("co_freevars")?.extract()?;
            if let Some(index) = names.iter().position(|free| free == name) {
                let cell = cells.get_item(index)?;
                let Ok(value) = cell.getattr(intern!(py, "cell_contents")) else { return Ok(None) };
                return self.read(Place::Cell(cell.unbind()), name, &value);
            }
        }
        let globals = function.getattr(intern!(py, "__globals__"))?.cast_into::<PyDict>()?;
        let Some(value) = globals.get_item(name)? else { return Ok(None) };
        self.read(Place::Dict(globals.unbind()), name, &value)
    }

    fn try_default(&mut self, function: Handle, parameter: &str) -> PyResult<Constant> {
        let signature =
            self.py.import("inspect")?.call_method1("signature", (self.function(function)?.getattr("fn")?,))?;
        self.constant(&signature.getattr("parameters")?.get_item(parameter)?.getattr("default")?)
    }

    fn try_attribute(&mut self, object: Handle, name: &str) -> PyResult<Option<Constant>> {
        let object = self.object(object);
        match object.getattr(name) {
            // The language does not change, and each read is checked again at every launch.
            Ok(value) if is_language(&object) => self.constant(&value).map(Some),
            Ok(value) => self.read(Place::Attribute(object.unbind()), name, &value),
            Err(error) if error.is_instance_of::<PyAttributeError>(self.py) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn try_call(
        &mut self,
        callee: &Bound<'py, PyAny>,
        args: &[Constant],
        keywords: &[(&str, Constant)],
    ) -> PyResult<Constant> {
        let args = args.iter().map(|arg| self.to_python(arg)).collect::<PyResult<Vec<_>>>()?;
        let named = PyDict::new(self.py);
        for (name, value) in keywords {
            named.set_item(name, self.to_python(value)?)?;
        }
        self.constant(&callee.call(PyTuple::new(self.py, args)?, Some(&named))?)
    }
}

impl Host for PythonHost<'_> {
    fn source(&mut self, function: Handle) -> Result<Source, String> {
        self.try_source(function).map_err(sentence)
    }

    fn global(&mut self, function: Handle, name: &str) -> Result<Option<Constant>, String> {
        self.try_global(function, name).map_err(sentence)
    }

    fn default(&mut self, function: Handle, parameter: &str) -> Result<Constant, String> {
        self.try_default(function, parameter).map_err(sentence)
    }

    fn attribute(&mut self, object: Handle, name: &str) -> Result<Option<Constant>, String> {
        self.try_attribute(object, name).map_err(sentence)
    }

    fn call(&mut self, object: Handle, args: &[Constant], keywords: &[(&str, Constant)]) -> Result<Constant, String> {
        self.inspect("as_callable", object).and_then(|callee| self.try_call(&callee, args, keywords)).map_err(sentence)
    }

    fn operator(&mut self, name: &str, operands: &[Constant]) -> Result<Constant, String> {
        let function = self.py.import("operator").and_then(|module| module.getattr(name));
        function.and_then(|function| self.try_call(&function, operands, &[])).map_err(sentence)
    }

    fn options(&mut self) -> Options {
        self.options
    }

    fn class(&mut self, object: Handle) -> Option<Class> {
        let (fields, methods, is_tuple) = self.inspect("describe_class", object).ok()?.extract().ok()?;
        Some(Class { fields, methods, is_tuple })
    }

    fn is_compilable(&mut self, object: Handle) -> bool {
        self.inspect("is_compilable", object).and_then(|answer| answer.is_truthy()).unwrap_or(false)
    }

    fn target_info(&mut self) -> Result<Handle, String> {
        let module = self.py.import("smalti.language.target_info").map_err(sentence)?;
        Ok(self.handle(&module))
    }

    fn print(&mut self, line: &str) {
        // A closed stdout is no reason to fail a compilation.
        let _ = self.py.import("builtins").and_then(|builtins| builtins.call_method1("print", (line,)));
    }
}

/// Where a module lies inside the language's. Real Triton's counts too, for kernels that were written against it.
fn language_path(module: &str) -> Option<&str> {
    let rest = module.strip_prefix("smalti.language").or(module.strip_prefix("triton.language"))?;
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') }
}

fn sentence(error: PyErr) -> String {
    error.to_string()
}
