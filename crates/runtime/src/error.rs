//! What can go wrong, panics included.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no such device, or it cannot be used.
    #[error("{0}")]
    Device(String),
    /// An environment variable or an option has a wrong value.
    #[error("{0}")]
    Setting(String),
    /// The grid or the arguments do not suit the kernel or the target.
    #[error("{0}")]
    Launch(String),
    #[error(transparent)]
    Assembly(#[from] smalti_assembly::Error),
    #[error(transparent)]
    Gpu(#[from] smalti_gpu::Error),
    #[error(transparent)]
    Cpu(#[from] smalti_cpu::Error),
    /// The driver or the C compiler did not make machine code of ours.
    #[error("{0}")]
    Toolchain(String),
    #[error("{call} failed: {reason}")]
    Driver { call: &'static str, reason: String },
    /// The interpreter or the simulator caught the kernel doing what it must not.
    #[error("{0}")]
    Fault(String),
    #[error("internal error in smalti (please report it, with the kernel): {0}")]
    Internal(String),
}

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static CAUGHT: Cell<Option<String>> = const { Cell::new(None) };
}

/// Makes an [`Error::Internal`] of a panic in `work`, and prints nothing. Other panics print as before.
pub fn catch_panics<T>(work: impl FnOnce() -> T) -> Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let outer = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !CATCHING.get() {
                return outer(info);
            }
            let place = info.location().map_or(String::new(), |at| format!(" [{}:{}]", at.file(), at.line()));
            CAUGHT.set(Some(format!("{}{place}", info.payload_as_str().unwrap_or("no message"))));
        }));
    });
    let was_catching = CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(was_catching);
    outcome.map_err(|_| Error::Internal(CAUGHT.take().unwrap_or_else(|| "a worker thread failed".into())))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_becomes_an_error_with_its_message_and_place() {
        let error = super::catch_panics(|| panic!("lost a register")).unwrap_err().to_string();
        assert!(error.contains("lost a register") && error.contains("error.rs"), "{error}");
    }
}
