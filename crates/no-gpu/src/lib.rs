//! Has the GPU back end's interface and refuses every kernel, so that the runtime builds without that back end.

use smalti_ir::Func;
use smalti_ir::launch::{Assumptions, Launch};
use smalti_simt::{Argument, Kernel};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("this build has no GPU back end")]
    Absent,
    #[error("the kernel needs too much shared memory")]
    OutOfSharedMemory {},
}

pub struct Chip;

impl Chip {
    pub fn hopper(_multiprocessors: u32) -> Self {
        Self
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Options {
    pub warps: u32,
    pub stages: u32,
    pub fuse_multiply_add: bool,
    pub dependent_launch: bool,
    pub disabled: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self { warps: 4, stages: 3, fuse_multiply_add: true, dependent_launch: false, disabled: 0 }
    }
}

pub struct Compiled {
    pub kernel: Kernel,
    pub assumptions: Assumptions,
    pub remarks: Vec<String>,
    pub schedule: String,
    pub cluster: u32,
}

impl Compiled {
    pub fn grid(&self, launch: &dyn Launch) -> [u32; 3] {
        launch.grid()
    }

    pub fn arguments(&self, _: &dyn Launch) -> impl Iterator<Item = Argument> {
        std::iter::empty()
    }
}

pub fn compile(_: &Func, _: &Chip, _: &Options, _: &dyn Launch) -> Result<Compiled, Error> {
    Err(Error::Absent)
}
