//! The keywords of a launch that are options.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use smalti_runtime::Options;

#[derive(Clone, Copy)]
pub enum LaunchOption {
    Warps,
    Stages,
    Cluster,
    Fusion,
    DependentLaunch,
    /// Tunes another compiler, and changes no result.
    Ignored,
    /// Accepted when it is false, None or empty. Otherwise it asks for this, which cannot be done.
    Off(&'static str),
    /// Accepted with this value alone, as it prints.
    Only(&'static str),
}

use LaunchOption::*;

pub const OPTIONS: [(&str, LaunchOption); 20] = [
    ("num_warps", Warps),
    ("num_stages", Stages),
    ("enable_fp_fusion", Fusion),
    ("launch_pdl", DependentLaunch),
    ("maxnreg", Ignored),
    ("ptx_version", Ignored),
    ("ptx_options", Ignored),
    ("sanitize_overflow", Ignored),
    ("enable_reflect_ftz", Ignored),
    ("matrix_instr_nonkdim", Ignored),
    ("waves_per_eu", Ignored),
    ("kpack", Ignored),
    ("debug", Off("checking assertions at run time")),
    ("launch_cooperative_grid", Off("a cooperative launch")),
    ("extern_libs", Off("linking LLVM bitcode")),
    ("ir_override", Off("replacing the IR")),
    ("max_num_imprecise_acc_default", Off("a default for max_num_imprecise_acc")),
    ("num_ctas", Cluster),
    ("warp_size", Only("32")),
    ("default_dot_input_precision", Only("tf32")),
];

impl LaunchOption {
    pub fn apply(self, value: &Bound<'_, PyAny>, options: &mut Options) -> PyResult<()> {
        match self {
            _ if value.is_none() => {}
            Warps => options.warps = value.extract()?,
            Stages => options.stages = value.extract::<u32>()?.max(1),
            Cluster => options.cluster = value.extract::<u32>()?.clamp(1, 2),
            Fusion => options.fuse_multiply_add = value.is_truthy()?,
            DependentLaunch => options.dependent_launch = value.is_truthy()?,
            Off(what) if value.is_truthy()? => return Err(PyValueError::new_err(format!("{what} is not supported"))),
            Only(allowed) if value.str()? != allowed => {
                return Err(PyValueError::new_err(format!("only {allowed} is supported, not {value}")));
            }
            Ignored | Off(_) | Only(_) => {}
        }
        Ok(())
    }
}
