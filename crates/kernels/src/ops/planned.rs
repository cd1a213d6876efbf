//! Launches that are worked out now, and compiled and run later.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;

use rustc_hash::FxHashSet;
use smalti_runtime::{Graph, Options, Stream, Target, Variant, catch_panics, observer};

use crate::{Call, Program, Result};

/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;

/// A launch that is neither compiled nor run.
pub struct Planned {
    pub(super) program: &'static Program,
    pub(super) call: Call,
    pub(super) options: Options,
}

/// A launch that was compiled and not run.
pub struct Recorded {
    pub name: &'static str,
    pub variant: Arc<Variant>,
    pub call: Call,
}

impl Planned {
    pub fn compile(&self, target: Target) -> Result<Recorded> {
        let variant = self.program.variant(&self.call, target, self.options.clone())?;
        Ok(Recorded { name: self.program.name(), variant, call: self.call.clone() })
    }

    /// All that its speed depends on but the device: the program's text, and each argument that is no address.
    pub fn description(&self) -> String {
        format!("{} {}\n{}", self.program.name(), self.call.description(), self.program.source())
    }

    /// Compiles on all cores, so that [`Planned::compile`] then has little to do but report what went wrong.
    ///
    /// `progress` is told how many kernels of how many are done. If it says to stop, the result is false.
    pub fn compile_all<'a>(
        all: impl IntoIterator<Item = &'a Self>,
        target: Target,
        progress: &mut dyn FnMut(usize, usize) -> bool,
    ) -> bool {
        let mut seen = FxHashSet::default();
        let missing = all.into_iter().filter(|it| !it.program.has_variant(&it.call, target, &it.options));
        let missing = Vec::from_iter(
            missing.filter(|&it| seen.insert((std::ptr::from_ref(it.program), &it.call.signature, &it.options))),
        );
        if missing.len() < 2 {
            return missing.is_empty() || progress(1, 1);
        }
        let (next, (finished, reports)) = (AtomicUsize::new(0), mpsc::channel());
        thread::scope(|scope| {
            for _ in 0..thread::available_parallelism().map_or(1, usize::from).min(missing.len()) {
                let (finished, next, missing) = (finished.clone(), &next, &missing);
                let work = move || {
                    while let Some(planned) = missing.get(next.fetch_add(1, Relaxed)) {
                        let _ = catch_panics(|| planned.compile(target));
                        let _ = finished.send(());
                    }
                };
                // With no threads to be had, the caller compiles one kernel after another.
                let _ = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
            }
            drop(finished);
            let goes_on = reports.iter().zip(1..).all(|((), done)| progress(done, missing.len()));
            next.store(missing.len(), Relaxed);
            goes_on
        })
    }
}

/// Launches, which go as one graph where the target has those.
pub struct Sequence {
    launches: Vec<Recorded>,
    graph: Option<Graph>,
}

impl Sequence {
    pub fn new(target: Target, launches: Vec<Recorded>) -> Result<Self> {
        let is_wanted = launches.len() > 1 && std::env::var_os("SMALTI_GRAPHS").is_none_or(|value| value != "0");
        let pairs = launches.iter().map(|it| (&*it.variant, &it.call as _));
        // SAFETY: each variant was compiled for the call beside it.
        let graph = if is_wanted { unsafe { Graph::of(target, pairs)? } } else { None };
        Ok(Self { launches, graph })
    }

    /// # Safety
    /// The stream is the target's, and the memory that the launches were planned on is theirs until they have run.
    pub unsafe fn launch(&mut self, stream: Stream, is_captured: bool) -> smalti_runtime::Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match &mut self.graph {
                Some(graph) if !is_captured && observer().is_none() => graph.launch(stream),
                _ => self.launches.iter().try_for_each(|it| it.variant.run(&it.call, stream)),
            }
        }
    }
}
