//! Borrows the threads of an OpenMP runtime that the process has loaded already, as PyTorch does.
//!
//! Its workers spin for milliseconds after each parallel region, on the cores that threads of our own would need.
//! But a region ends only when every worker has been through it, which on a busy machine can take a time slice. The own
//! pool waits for nobody who has not started, so launches go there for a while after such a stall.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};
use std::{mem, ptr};

/// A search for the runtime takes longer than a launch, so one that fails is not repeated for so many launches.
const LAUNCHES_BETWEEN_SEARCHES: u32 = 256;
/// Longer than a sleeping thread takes to wake on an idle core.
const STALL: Duration = Duration::from_millis(1);
/// The runtime is left alone for so many times the length of a stall.
const RESPITE: u32 = 32;
/// `omp_pause_soft`
const PAUSE_SOFT: c_int = 1;

/// The entry points of GNU's runtime, which LLVM's and Intel's have too.
pub struct OpenMp {
    parallel: unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, threads: c_uint, flags: c_uint),
    max_threads: extern "C" fn() -> c_int,
    thread_number: extern "C" fn() -> c_int,
    pause: extern "C" fn(kind: c_int) -> c_int,
    found_at: Instant,
    /// In microseconds since then.
    shunned_until: AtomicU64,
}

static FOUND: AtomicPtr<OpenMp> = AtomicPtr::new(ptr::null_mut());
/// Once set, this process keeps to its own pool.
static REFUSED: AtomicBool = AtomicBool::new(false);

impl OpenMp {
    /// The runtime, if there is one that is safe to use and the user has not chosen a number of threads.
    pub fn get() -> Option<&'static Self> {
        static MISSES: AtomicU32 = AtomicU32::new(0);
        if REFUSED.load(Relaxed) {
            return None;
        }
        Self::found().or_else(|| {
            MISSES.fetch_add(1, Relaxed).is_multiple_of(LAUNCHES_BETWEEN_SEARCHES).then(Self::adopt).flatten()
        })
    }

    /// The size of a team, which `torch.set_num_threads` sets.
    pub fn threads(&self) -> usize {
        (self.max_threads)().max(1) as usize
    }

    pub fn has_stalled_lately(&self) -> bool {
        self.found_at.elapsed() < Duration::from_micros(self.shunned_until.load(Relaxed))
    }

    /// Calls `task` with the number of each thread of a team, and waits for all. The team may be smaller than usual.
    pub fn run(&self, task: &(dyn Fn(usize) + Sync)) {
        extern "C" fn member(region: *mut c_void) {
            // SAFETY: `run` passes a pointer to such a closure, which outlives the region.
            unsafe { (*region.cast::<&(dyn Fn() + Sync)>())() }
        }
        let began = Instant::now();
        let mut region: &(dyn Fn() + Sync) = &|| {
            let now = Instant::now();
            if now - began > STALL {
                let until = now - self.found_at + (now - began).min(8 * STALL) * RESPITE;
                self.shunned_until.store(until.as_micros() as u64, Relaxed);
            }
            task((self.thread_number)() as usize);
        };
        // SAFETY: this is the call that gcc makes for `#pragma omp parallel`.
        unsafe { (self.parallel)(member, (&raw mut region).cast(), 0, 0) }
    }

    fn found() -> Option<&'static Self> {
        // SAFETY: what is published there is never freed.
        unsafe { FOUND.load(Acquire).as_ref() }
    }

    fn adopt() -> Option<&'static Self> {
        let runtime = Self::search()?;
        if crate::pool::chosen_threads().is_some() || may_be_forked() {
            REFUSED.store(true, Relaxed);
            return None;
        }
        // A child has none of the team's threads, and GNU's runtime would wait for them forever. Ending the team
        // first keeps our launches from breaking the child's own parallel regions.
        extern "C" fn before_fork() {
            OpenMp::found().map(|runtime| (runtime.pause)(PAUSE_SOFT));
        }
        extern "C" fn in_child() {
            REFUSED.store(true, Relaxed);
            FOUND.store(ptr::null_mut(), Release);
        }
        // SAFETY: the first handler runs in the parent, and the second only stores to atomics. Both may be repeated.
        unsafe { libc::pthread_atfork(Some(before_fork), None, Some(in_child)) };
        FOUND.store(Box::into_raw(Box::new(runtime)), Release);
        Self::found()
    }

    fn search() -> Option<Self> {
        // SAFETY: the types are those of OpenMP 5.0 and of GNU's ABI.
        unsafe {
            Some(Self {
                parallel: symbol(c"GOMP_parallel")?,
                max_threads: symbol(c"omp_get_max_threads")?,
                thread_number: symbol(c"omp_get_thread_num")?,
                pause: symbol(c"omp_pause_resource_all")?,
                found_at: Instant::now(),
                shunned_until: AtomicU64::new(0),
            })
        }
    }
}

/// A function in the process's global scope. The loader keeps its library for as long as it keeps ours.
///
/// # Safety
/// `F` must be the type of a pointer to it.
unsafe fn symbol<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name ends in a zero, and the caller vouches for the type.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!address.is_null()).then(|| mem::transmute_copy(&address))
    }
}

/// Whether the process may have come from a fork without an exec, even one from before this library was loaded.
/// Only Linux tells: the ninth field of `stat` has the flags, which some sandboxes leave zero.
fn may_be_forked() -> bool {
    const PF_FORKNOEXEC: u64 = 0x40;
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let flags = stat.rsplit_once(')').and_then(|(_, fields)| fields.split_whitespace().nth(6)?.parse::<u64>().ok());
    flags.is_none_or(|flags| flags == 0 || flags & PF_FORKNOEXEC != 0)
}
