//! A kernel's parameters, and the binding of a call's arguments to them.

use pyo3::exceptions::{PyKeyError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use smallvec::SmallVec;
use smalti_front::DType;
use smalti_runtime::Options;

use crate::errors::about;
use crate::options::{LaunchOption, OPTIONS};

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
    /// From each keyword to its position in `meanings`.
    keywords: Py<PyDict>,
    /// A keyword may be both a parameter and an option, like `num_stages`.
    meanings: Vec<(Option<usize>, Option<LaunchOption>)>,
}

/// One value for each parameter.
pub type Arguments<'py> = SmallVec<[Bound<'py, PyAny>; 32]>;

impl Signature {
    pub fn new(py: Python<'_>, kernel: String, params: &[Bound<'_, PyAny>]) -> PyResult<Self> {
        let parameters = params.iter().map(Parameter::new).collect::<PyResult<Vec<_>>>()?;
        let (keywords, mut meanings) = (PyDict::new(py), Vec::new());
        for name in parameters.iter().map(|parameter| parameter.name.as_str()).chain(OPTIONS.map(|(name, _)| name)) {
            keywords.set_item(PyString::intern(py, name), meanings.len())?;
            let position = parameters.iter().position(|parameter| parameter.name == name);
            meanings.push((position, OPTIONS.iter().find(|(known, _)| *known == name).map(|&(_, option)| option)));
        }
        Ok(Self { kernel, parameters, keywords: keywords.unbind(), meanings })
    }

    pub fn bind<'py>(
        &self,
        positional: &Bound<'py, PyTuple>,
        named: Option<&Bound<'py, PyDict>>,
        options: &mut Options,
    ) -> PyResult<Arguments<'py>> {
        let (py, kernel, count) = (positional.py(), &self.kernel, self.parameters.len());
        if positional.len() > count {
            let (names, given) = (self.names(0..count), positional.len());
            return Err(PyTypeError::new_err(format!(
                "{kernel}() takes {count} arguments ({names}) but {given} were given"
            )));
        }
        let mut slots: SmallVec<[_; 32]> = positional.iter().map(Some).collect();
        slots.resize(count, None);
        for (name, value) in named.into_iter().flatten() {
            let Some(meaning) = self.keywords.bind(py).get_item(&name)? else {
                return Err(PyKeyError::new_err(format!(
                    "`{name}` is neither a parameter of {kernel}() nor a launch option"
                )));
            };
            let (position, option) = self.meanings[meaning.extract::<usize>()?];
            if let Some(option) = option {
                option.apply(&value, options).map_err(|error| about(py, &format!("launch option `{name}`"), error))?;
            }
            if position.is_some_and(|position| slots[position].replace(value).is_some()) {
                return Err(PyTypeError::new_err(format!("{kernel}() got two values for `{name}`")));
            }
        }
        let is_missing = |&at: &usize| slots[at].is_none() && self.parameters[at].default.is_none();
        if (0..count).any(|at| is_missing(&at)) {
            let names = self.names((0..count).filter(is_missing));
            return Err(PyTypeError::new_err(format!("{kernel}() is missing arguments for: {names}")));
        }
        let default = |parameter: &Parameter| Some(parameter.default.as_ref()?.bind(py).clone());
        Ok(slots
            .into_iter()
            .zip(&self.parameters)
            .filter_map(|(slot, parameter)| slot.or_else(|| default(parameter)))
            .collect())
    }

    fn names(&self, positions: impl Iterator<Item = usize>) -> String {
        positions.map(|at| self.parameters[at].name.as_str()).collect::<Vec<_>>().join(", ")
    }
}
