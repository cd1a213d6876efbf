//! Constants by name, and launch options.

use std::collections::BTreeMap;

use smalti_runtime::{DriverOptions, Options, options_from_environment};

use crate::{DType, Error, Result};

/// Values for some of a kernel's parameters, and launch options. What it does not set stays as it was.
///
/// The options are those of a launch from Python, under the same names.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Config {
    pub(crate) constants: BTreeMap<String, Constant>,
    settings: BTreeMap<Setting, u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Setting {
    Warps,
    Stages,
    Cluster,
    Split,
    Registers,
    Fusion,
    DependentLaunch,
    Cooperative,
    Debug,
    Overflow,
}

/// A value known at compile time.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Constant {
    /// Python's `None`.
    None,
    /// A `bool`.
    Bool(bool),
    /// An `int`.
    Int(i128),
    /// A `float`.
    Float(f64),
    /// A `str`.
    Text(String),
    /// A type such as `tl.float16`.
    Type(DType),
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($ty:ty) $setting:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, value: $ty) -> Self {
            self.settings.insert(Setting::$setting, value.into());
            self
        }
    )*};
}

impl Config {
    /// One that sets nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes the parameter `name` a constant. Launches then leave it out of their arguments.
    pub fn constant(mut self, name: &str, value: impl Into<Constant>) -> Self {
        self.constants.insert(name.into(), value.into());
        self
    }

    setters! {
        /// A hint: a power of two up to 32. The default is 4.
        num_warps(u32) Warps;
        /// A hint: the depth of a pipelined loop's buffers. The default is 3.
        num_stages(u32) Stages;
        /// With 2 or more, blocks run in clusters of two where they can.
        num_ctas(u32) Cluster;
        /// With 2 to 8, that many blocks share each program's loop of dots.
        split_k_ctas(u32) Split;
        /// The most registers that the driver gives a thread.
        maxnreg(u32) Registers;
        /// Whether a multiplication may be fused into an addition, as it may by default.
        enable_fp_fusion(bool) Fusion;
        /// Whether the kernel may start before the one ahead of it in the stream ends.
        launch_pdl(bool) DependentLaunch;
        /// Whether all programs run at once, so that they may wait for each other.
        launch_cooperative_grid(bool) Cooperative;
        /// Whether `assert` and `tl.device_assert` are checked.
        debug(bool) Debug;
        /// Whether `debug` also checks for integer overflow, as it does by default.
        sanitize_overflow(bool) Overflow;
    }

    /// The constant `name`, if it has one.
    pub fn get(&self, name: &str) -> Option<&Constant> {
        self.constants.get(name)
    }

    /// The constant `name`, which must be a positive integer: a tile's size, from which to compute a grid.
    pub fn size(&self, name: &str) -> Result<usize> {
        let size = if let Some(&Constant::Int(size @ 1..)) = self.get(name) { size.try_into().ok() } else { None };
        size.ok_or_else(|| Error::argument(format!("the configuration has no positive integer `{name}`")))
    }

    pub(crate) fn overlaid_with(mut self, other: &Self) -> Self {
        self.constants.extend(other.constants.clone());
        self.settings.extend(&other.settings);
        self
    }

    /// What the front end, the back end and the driver are told.
    pub(crate) fn options(&self) -> Result<(smalti_front::Options, Options, DriverOptions)> {
        let (mut front, mut back) = (smalti_front::Options::default(), options_from_environment()?);
        let mut driver = DriverOptions::default();
        for (setting, &value) in &self.settings {
            match setting {
                Setting::Warps => back.warps = value,
                Setting::Stages => back.stages = value.max(1),
                Setting::Cluster => back.cluster = value.clamp(1, 2),
                Setting::Split if (1..=8).contains(&value) => back.split = value,
                Setting::Split => return Err(Error::argument(format!("split_k_ctas must be 1 to 8, not {value}"))),
                Setting::Registers => driver.max_registers = Some(value),
                Setting::Fusion => back.fuse_multiply_add = value != 0,
                Setting::DependentLaunch => back.dependent_launch = value != 0,
                Setting::Cooperative => driver.cooperative = value != 0,
                Setting::Debug => front.debug = value != 0,
                Setting::Overflow => front.sanitize_overflow = value != 0,
            }
        }
        front.warps = Some(back.warps);
        Ok((front, back, driver))
    }
}

impl Constant {
    pub(crate) fn inner(&self) -> smalti_front::Constant {
        use smalti_front::Constant as Inner;
        match self {
            Self::None => Inner::None,
            Self::Bool(value) => Inner::Bool(*value),
            Self::Int(value) => Inner::Int(*value),
            Self::Float(value) => Inner::Float(*value),
            Self::Text(text) => Inner::Str(text.clone()),
            Self::Type(dtype) => Inner::DType(dtype.inner()),
        }
    }
}

macro_rules! conversions {
    ($($variant:ident as $held:ty: $($source:ty),*;)*) => {$($(
        impl From<$source> for Constant {
            fn from(value: $source) -> Self {
                Self::$variant(value as $held)
            }
        }
    )*)*};
}

conversions! {
    Bool as bool: bool;
    Int as i128: i32, i64, u32, u64, usize;
    Float as f64: f32, f64;
    Type as DType: DType;
}

impl From<&str> for Constant {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}
