//! The keywords of a launch that are options.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use smalti_runtime::{DriverOptions, Options, options_from_environment};

use crate::errors::{about, runtime_error};

/// What the options of a launch come to, for each stage of compiling.
#[derive(Clone, PartialEq)]
pub struct Settings {
    pub front: smalti_front::Options,
    pub back: Options,
    pub driver: DriverOptions,
}

impl Settings {
    pub fn from_environment() -> PyResult<Self> {
        let back = options_from_environment().map_err(runtime_error)?;
        Ok(Self { front: Default::default(), back, driver: DriverOptions::default() })
    }

    /// Entries that are no options are passed over, as `triton.compile` does.
    pub fn from_dict(given: &Bound<'_, PyDict>) -> PyResult<Self> {
        let mut settings = Self::from_environment()?;
        for (name, option) in OPTIONS {
            given.get_item(name)?.map_or(Ok(()), |value| option.apply(name, &value, &mut settings))?;
        }
        Ok(settings)
    }

    pub fn to_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let Self { front, back, driver } = self;
        let counts = [
            ("num_warps", back.warps),
            ("num_stages", back.stages),
            ("num_ctas", back.cluster),
            ("split_k_ctas", back.split),
        ];
        let flags = [
            ("debug", front.debug),
            ("sanitize_overflow", front.sanitize_overflow),
            ("enable_fp_fusion", back.fuse_multiply_add),
            ("launch_pdl", back.dependent_launch),
            ("launch_cooperative_grid", driver.cooperative),
        ];
        let all = counts.into_py_dict(py)?;
        all.update(flags.into_py_dict(py)?.as_mapping())?;
        all.set_item("maxnreg", driver.max_registers).map(|()| all)
    }
}

#[derive(Clone, Copy)]
pub enum LaunchOption {
    Warps,
    Stages,
    Cluster,
    Split,
    Fusion,
    DependentLaunch,
    Cooperative,
    Registers,
    Debug,
    Overflow,
    /// Accepted if it names only libdevice, which is built in.
    Libraries,
    /// Tunes another compiler, and changes no result.
    Ignored,
    /// Accepted when it is false, None or empty. Otherwise it asks for this, which cannot be done.
    Off(&'static str),
    /// Accepted with this value alone, as it prints.
    Only(&'static str),
}

use LaunchOption::*;

pub const OPTIONS: [(&str, LaunchOption); 23] = [
    ("num_warps", Warps),
    ("num_stages", Stages),
    ("enable_fp_fusion", Fusion),
    ("launch_pdl", DependentLaunch),
    ("maxnreg", Registers),
    ("ptx_version", Ignored),
    ("ptx_options", Ignored),
    ("sanitize_overflow", Overflow),
    ("enable_reflect_ftz", Ignored),
    ("matrix_instr_nonkdim", Ignored),
    ("waves_per_eu", Ignored),
    ("kpack", Ignored),
    ("schedule_hint", Ignored),
    ("instrumentation_mode", Off("instrumentation")),
    ("debug", Debug),
    ("launch_cooperative_grid", Cooperative),
    ("extern_libs", Libraries),
    ("ir_override", Off("replacing the IR")),
    ("max_num_imprecise_acc_default", Off("a default for max_num_imprecise_acc")),
    ("num_ctas", Cluster),
    ("split_k_ctas", Split),
    ("warp_size", Only("32")),
    ("default_dot_input_precision", Only("tf32")),
];

impl LaunchOption {
    pub fn apply(self, name: &str, value: &Bound<'_, PyAny>, settings: &mut Settings) -> PyResult<()> {
        self.set(value, settings).map_err(|error| about(value.py(), &format!("launch option `{name}`"), error))
    }

    fn set(self, value: &Bound<'_, PyAny>, Settings { front, back, driver }: &mut Settings) -> PyResult<()> {
        match self {
            _ if value.is_none() => {}
            Warps => back.warps = value.extract()?,
            Stages => back.stages = value.extract::<u32>()?.max(1),
            Cluster => back.cluster = value.extract::<u32>()?.clamp(1, 2),
            Split => match value.extract()? {
                blocks @ 1..=8 => back.split = blocks,
                blocks => return Err(PyValueError::new_err(format!("it must be from 1 to 8, not {blocks}"))),
            },
            Fusion => back.fuse_multiply_add = value.is_truthy()?,
            DependentLaunch => back.dependent_launch = value.is_truthy()?,
            Cooperative => driver.cooperative = value.is_truthy()?,
            Registers => driver.max_registers = Some(value.extract()?),
            Debug => front.debug = value.is_truthy()?,
            Overflow => front.sanitize_overflow = value.is_truthy()?,
            Libraries => {
                let named = value.py().get_type::<PyDict>().call1((value,))?;
                if named.len()? > named.contains("libdevice")?.into() {
                    return Err(PyValueError::new_err("linking LLVM bitcode is not supported"));
                }
            }
            Off(what) if value.is_truthy()? => return Err(PyValueError::new_err(format!("{what} is not supported"))),
            Only(allowed) if value.str()? != allowed => {
                return Err(PyValueError::new_err(format!("only {allowed} is supported, not {value}")));
            }
            Ignored | Off(_) | Only(_) => {}
        }
        Ok(())
    }
}
