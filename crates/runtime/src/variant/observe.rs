//! Hands every launch of the process to a tool, such as the sanitizer.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use smalti_ir::Func;
use smalti_ir::launch::Launch;

use super::Variant;
use crate::{DriverOptions, Error, Result, Stream, Target};

pub trait Observer: Send + Sync {
    /// Takes the place of [`Variant::run`], for a grid that is not empty. Launches that it makes itself are not
    /// observed.
    ///
    /// # Safety
    /// As for [`Variant::run`].
    unsafe fn launch(&self, variant: &Variant, launch: &dyn Launch, stream: Stream) -> Result<()>;

    /// Whether kernels are to keep their 32-bit indices even on huge tensors.
    fn wants_indices_as_written(&self) -> bool;
}

static OBSERVER: OnceLock<Box<dyn Observer>> = OnceLock::new();

thread_local! {
    static IS_OBSERVING: Cell<bool> = const { Cell::new(false) };
}

/// It stays for the rest of the process.
pub fn observe(observer: Box<dyn Observer>) -> Result<()> {
    OBSERVER.set(observer).map_err(|_| Error::Setting("the launches of this process are already observed".into()))
}

#[inline(always)]
pub fn observer() -> Option<&'static dyn Observer> {
    OBSERVER.get().filter(|_| !IS_OBSERVING.get()).map(|observer| &**observer)
}

impl Variant {
    /// # Safety
    /// As for [`Variant::run`].
    #[cold]
    pub(super) unsafe fn run_by(&self, observer: &dyn Observer, launch: &dyn Launch, stream: Stream) -> Result<()> {
        IS_OBSERVING.set(true);
        // SAFETY: the caller's promise.
        let outcome = crate::catch_panics(|| unsafe { observer.launch(self, launch, stream) });
        IS_OBSERVING.set(false);
        outcome?
    }

    /// The tile IR that it was made of.
    pub fn func(&self) -> &Arc<Func> {
        &self.func
    }

    pub fn target(&self) -> Target {
        self.target
    }

    pub fn driver_options(&self) -> DriverOptions {
        self.driver
    }
}
