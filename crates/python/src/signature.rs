//! A kernel's parameters, and the binding of a call's arguments to them.

use pyo3::exceptions::{PyKeyError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use smalti_front::DType;

use crate::fastcall::Call;
use crate::options::{LaunchOption, OPTIONS, Settings};

pub struct Parameter {
    pub name: String,
    default: Option<Py<PyAny>>,
    pub is_constexpr: bool,
    /// Overrides the argument's own type.
    pub annotation: Option<DType>,
    pub specialize: bool,
    pub specialize_alignment: bool,
}

impl Parameter {
    /// Reads a `KernelParam`.
    fn new(param: &Bound<'_, PyAny>) -> PyResult<Self> {
        let flag = |name| param.getattr(name)?.is_truthy();
        let specialize = !flag("do_not_specialize")?;
        Ok(Self {
            name: param.getattr("name")?.extract()?,
            default: flag("has_default")?.then(|| param.getattr("default").map(Bound::unbind)).transpose()?,
            is_constexpr: flag("is_constexpr")?,
            annotation: param.getattr("annotation")?.extract::<String>()?.parse().ok(),
            specialize,
            specialize_alignment: specialize && !flag("do_not_specialize_on_alignment")?,
        })
    }
}

pub struct Signature {
    pub kernel: String,
    pub parameters: Vec<Parameter>,
    /// The parameters, and then the options.
    keywords: Vec<Keyword>,
    /// Positions in `keywords`, by the address of the interned name, which is what nearly every call passes.
    interned: FxHashMap<usize, usize>,
}

/// It may be both a parameter and an option, like `num_stages`.
struct Keyword {
    name: Py<PyString>,
    position: Option<usize>,
    option: Option<(&'static str, LaunchOption)>,
}

/// One value for each parameter, once a call is bound.
pub type Arguments<'a, 'py> = SmallVec<[Option<&'a Bound<'py, PyAny>>; 64]>;

impl Signature {
    pub fn new(py: Python<'_>, kernel: String, params: &[Bound<'_, PyAny>]) -> PyResult<Self> {
        let parameters = params.iter().map(Parameter::new).collect::<PyResult<Vec<_>>>()?;
        let names = parameters.iter().map(|parameter| parameter.name.as_str()).chain(OPTIONS.map(|(name, _)| name));
        let keyword = |name| Keyword {
            name: PyString::intern(py, name).unbind(),
            position: parameters.iter().position(|parameter| parameter.name == name),
            option: OPTIONS.into_iter().find(|(known, _)| *known == name),
        };
        let keywords: Vec<_> = names.map(keyword).collect();
        let interned = keywords.iter().enumerate().map(|(at, keyword)| (keyword.name.as_ptr().addr(), at)).collect();
        Ok(Self { kernel, parameters, keywords, interned })
    }

    #[inline(always)]
    pub fn bind<'a, 'py>(
        &'a self,
        py: Python<'py>,
        call: &Call<'a, 'py>,
        arguments: &mut Arguments<'a, 'py>,
        settings: &mut Settings,
    ) -> PyResult<()> {
        let (kernel, count, given) = (&self.kernel, self.parameters.len(), call.positional.len());
        if given > count {
            let names = self.names(0..count);
            return Err(PyTypeError::new_err(format!(
                "{kernel}() takes {count} arguments ({names}) but {given} were given"
            )));
        }
        arguments.extend((0..count).map(|at| call.positional.get(at)));
        let (arguments, mut unfilled) = (&mut arguments[..], count - given);
        for (at, value) in call.named.iter().enumerate() {
            let name = call.names.expect("named values have names").get_borrowed_item(at)?;
            let keyword = self.keyword(&name)?;
            if let Some((name, option)) = keyword.option {
                option.apply(name, value, settings)?;
            }
            if let Some(position) = keyword.position {
                if arguments[position].replace(value).is_some() {
                    return Err(PyTypeError::new_err(format!("{kernel}() got two values for `{}`", *name)));
                }
                unfilled -= 1;
            }
        }
        if unfilled > 0 {
            for (argument, parameter) in arguments.iter_mut().zip(&self.parameters) {
                *argument = argument.or(parameter.default.as_ref().map(|default| default.bind(py)));
            }
            if arguments.iter().any(Option::is_none) {
                let names = self.names((0..count).filter(|&at| arguments[at].is_none()));
                return Err(PyTypeError::new_err(format!("{kernel}() is missing arguments for: {names}")));
            }
        }
        Ok(())
    }

    pub fn by_name<'py>(&self, py: Python<'py>, arguments: &Arguments) -> PyResult<Bound<'py, PyDict>> {
        let by_name = PyDict::new(py);
        for (keyword, value) in self.keywords.iter().zip(arguments.iter().flatten()) {
            by_name.set_item(&keyword.name, value)?;
        }
        Ok(by_name)
    }

    fn keyword(&self, name: &Bound<'_, PyAny>) -> PyResult<&Keyword> {
        let by_text = || self.keywords.iter().position(|keyword| name.eq(&keyword.name).unwrap_or(false));
        let at = self.interned.get(&name.as_ptr().addr()).copied().or_else(by_text).ok_or_else(|| {
            PyKeyError::new_err(format!("`{name}` is neither a parameter of {}() nor a launch option", self.kernel))
        })?;
        Ok(&self.keywords[at])
    }

    fn names(&self, positions: impl Iterator<Item = usize>) -> String {
        positions.map(|at| self.parameters[at].name.as_str()).collect::<Vec<_>>().join(", ")
    }
}
