//! A kernel's second form, for tensors that 32-bit offsets cannot cover.

use std::sync::{Arc, OnceLock};

use smalti_ir::Func;
use smalti_ir::launch::Launch;
use smalti_opt::widen::{Hazard, widen};

use super::{Variants, optimized};
use crate::{Result, Target};

pub struct Huge {
    hazard: Hazard,
    /// Not yet optimised.
    original: Func,
    widened: OnceLock<Arc<Func>>,
    pub variants: Variants,
}

impl Huge {
    /// None if no index of the function can overflow.
    pub fn of(func: &Func) -> Option<Self> {
        let hazard = Hazard::of(func)?;
        Some(Self { hazard, original: func.clone(), widened: OnceLock::new(), variants: Variants::new() })
    }

    pub fn without_variants(self) -> Self {
        Self { variants: Variants::new(), ..self }
    }

    pub fn is_needed(&self, launch: &dyn Launch) -> bool {
        self.hazard.arises(launch)
    }

    /// The optimised function with 64-bit indices, made now if need be.
    pub fn func(&self, target: Target) -> Result<&Arc<Func>> {
        if let Some(widened) = self.widened.get() {
            return Ok(widened);
        }
        let mut func = self.original.clone();
        widen(&mut func);
        let func = optimized(func, target)?;
        Ok(self.widened.get_or_init(|| func))
    }
}
