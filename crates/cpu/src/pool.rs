//! Spreads the programs of a launch over the cores.
//!
//! Each thread starts on a share of its own, the same at every launch, so that it finds its data in its own cache.
//! Then it helps with the others'.
//!
//! Programs that may wait for one another are all one share. Threads claim runs of it in ascending order and finish
//! each run before the next. The lowest unfinished program is therefore always running, and one that waits for an
//! earlier one cannot deadlock.

use std::cell::RefCell;
use std::num::NonZero;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use smalti_ir::launch::Launch;

use crate::openmp::OpenMp;
use crate::{Compiled, Entry};

/// A launch with less [`Compiled::work`] than this is over before another core could help.
pub const WORTH_SHARING: u64 = 16_000;
/// The least work that is worth a claim, which moves a cache line between cores.
pub const WORTH_A_CLAIM: u64 = 2_000;
/// How long a thread spins before it sleeps: long enough to bridge launches that follow one another from Python.
const SPIN: Duration = Duration::from_micros(100);
const MAX_THREADS: usize = 1024;

/// Runs every program of `launch`, and returns when all have finished, or soon after one has failed an assertion.
/// Several threads may call it at once.
///
/// # Safety
/// `entry` must have been built from `compiled.source` and run on this processor, `compiled.assumptions` must admit
/// `launch`, and the kernel must touch only memory that it may.
pub unsafe fn run(entry: Entry, compiled: &Compiled, launch: &dyn Launch) -> Result<(), smalti_ir::Error> {
    let grid = launch.grid();
    let programs = grid.iter().fold(1u64, |product, &size| product.saturating_mul(size.into()));
    let is_worth_sharing = programs > 1 && programs.saturating_mul(compiled.work) >= WORTH_SHARING;
    let team = if is_worth_sharing { Team::get() } else { Team::Caller };
    let threads = team.threads() as u64;
    let shares = if compiled.may_wait { 1 } else { threads };
    let edge = |share: u64| (u128::from(programs) * u128::from(share) / u128::from(shares)) as u64;
    let job = Job {
        entry,
        arguments: (0..compiled.arguments).map(|index| launch.argument(index)).collect(),
        grid,
        arena_bytes: compiled.arena_bytes,
        least_claim: if threads > 1 { WORTH_A_CLAIM.div_ceil(compiled.work.max(1)) } else { programs },
        threads,
        shares: (0..shares).map(|share| Share { next: AtomicU64::new(edge(share)), end: edge(share + 1) }).collect(),
        failure: Default::default(),
    };
    match team {
        Team::Own(pool, _) if threads > 1 => pool.run(&job),
        Team::Borrowed(runtime) if threads > 1 => runtime.run(&|thread| job.finish(thread)),
        _ => job.finish(0),
    }
    let [assertion, x, y, z] = job.failure.map(AtomicU32::into_inner);
    let Some(number) = assertion.checked_sub(1) else { return Ok(()) };
    let mut error = compiled.assertions[number as usize].clone();
    error.message = format!("program ({x}, {y}, {z}) failed an assertion: {}", error.message);
    Err(error)
}

/// How many threads a large launch uses: `SMALTI_NUM_THREADS` if that is a positive number, or else as many as the
/// process's OpenMP runtime does if it has one, or else as many as its affinity mask and CPU quota allow.
pub fn threads() -> usize {
    // SAFETY: a published pool is never freed.
    let own = || unsafe { POOL.load(Acquire).as_ref() }.map_or_else(pool_size, |pool| pool.threads);
    OpenMp::get().map_or_else(own, OpenMp::threads)
}

pub fn chosen_threads() -> Option<NonZero<usize>> {
    std::env::var("SMALTI_NUM_THREADS").ok()?.trim().parse().ok()
}

fn pool_size() -> usize {
    chosen_threads().or_else(|| thread::available_parallelism().ok()).map_or(1, NonZero::get).min(MAX_THREADS)
}

/// The threads that run a launch.
enum Team {
    Caller,
    /// With a limit on how many of its threads take part.
    Own(&'static Pool, usize),
    Borrowed(&'static OpenMp),
}

impl Team {
    fn get() -> Self {
        match OpenMp::get() {
            Some(runtime) if runtime.has_stalled_lately() => Self::Own(Pool::get(), runtime.threads()),
            Some(runtime) => Self::Borrowed(runtime),
            None => Self::Own(Pool::get(), MAX_THREADS),
        }
    }

    fn threads(&self) -> usize {
        match self {
            Self::Caller => 1,
            Self::Own(pool, limit) => pool.threads.min(*limit),
            Self::Borrowed(runtime) => runtime.threads(),
        }
    }
}

/// Only [`run`] makes one, so its caller's promises hold for it.
struct Job {
    entry: Entry,
    arguments: SmallVec<[u64; 32]>,
    grid: [u32; 3],
    arena_bytes: usize,
    least_claim: u64,
    threads: u64,
    shares: SmallVec<[Share; 16]>,
    failure: [AtomicU32; 4],
}

/// The programs from `next` up to `end` are unclaimed. It has its cache lines to itself.
#[repr(align(128))]
struct Share {
    next: AtomicU64,
    end: u64,
}

#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "only kernels read it")] [u8; 64]);

thread_local! {
    static ARENA: RefCell<Vec<CacheLine>> = const { RefCell::new(Vec::new()) };
}

impl Job {
    /// Claims and runs some programs, unless none is left. Claims shrink toward the end, so that threads end together.
    fn advance(&self, share: &Share) -> bool {
        let claimants = self.threads / self.shares.len() as u64;
        let end_of = |first: u64| {
            let left = share.end - first;
            first + (left / (4 * claimants)).max(self.least_claim).min(left)
        };
        let claim = share.next.fetch_update(Relaxed, Relaxed, |first| (first < share.end).then(|| end_of(first)));
        let Ok(first) = claim else { return false };
        ARENA.with_borrow_mut(|arena| {
            let lines = self.arena_bytes.div_ceil(size_of::<CacheLine>());
            if arena.len() < lines {
                arena.resize_with(lines, || CacheLine([0; 64]));
            }
            let (arena, failure) = (arena.as_mut_ptr().cast(), self.failure.as_ptr().cast_mut().cast());
            // SAFETY: `run`'s caller vouches for the code and its arguments; the arena is this thread's and fits.
            unsafe { (self.entry)(self.arguments.as_ptr(), self.grid.as_ptr(), first, end_of(first), arena, failure) };
        });
        true
    }

    fn finish(&self, thread: usize) {
        let (earlier, own) = self.shares.split_at(thread % self.shares.len());
        for share in own.iter().chain(earlier) {
            while self.advance(share) {}
        }
    }
}

/// The workers of this process. A forked child has none of its parent's threads, so it starts a pool of its own.
static POOL: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());

#[derive(Default)]
struct Pool {
    /// With the caller.
    threads: usize,
    taken: AtomicBool,
    /// The job that workers may join, or null.
    job: AtomicPtr<Job>,
    /// Counts the jobs, so that a worker joins each once.
    epoch: AtomicU64,
    /// The workers that may hold a reference to the job.
    busy: AtomicUsize,
    job_posted: Signal,
    workers_left: Signal,
}

impl Pool {
    fn get() -> &'static Self {
        loop {
            // SAFETY: a published pool is never freed.
            if let Some(pool) = unsafe { POOL.load(Acquire).as_ref() } {
                return pool;
            }
            forget_pool_on_fork();
            // No lock guards this, since a fork could catch it held. The loser of a race leaks a few words.
            let pool: &'static Self = Box::leak(Box::new(Self { threads: pool_size(), ..Self::default() }));
            if POOL.compare_exchange(ptr::null_mut(), ptr::from_ref(pool).cast_mut(), SeqCst, SeqCst).is_ok() {
                for index in 1..pool.threads {
                    // Launches stay right with fewer workers, so a refusal by the system only ends the hiring.
                    if thread::Builder::new().name(format!("smalti-{index}")).spawn(move || pool.serve(index)).is_err()
                    {
                        break;
                    }
                }
            }
        }
    }

    fn run(&self, job: &Job) {
        // While another launch has the workers, this one makes progress alone.
        while self.taken.swap(true, Acquire) {
            if !job.shares.iter().any(|share| job.advance(share)) {
                return;
            }
        }
        self.share(job);
        self.taken.store(false, Release);
    }

    fn share(&self, job: &Job) {
        self.job.store(ptr::from_ref(job).cast_mut(), SeqCst);
        self.epoch.fetch_add(1, SeqCst);
        self.job_posted.notify();
        job.finish(0);
        self.job.store(ptr::null_mut(), SeqCst);
        self.workers_left.wait_until(|| self.busy.load(SeqCst) == 0);
    }

    fn serve(&self, thread: usize) {
        let mut served = 0;
        loop {
            self.job_posted.wait_until(|| self.epoch.load(SeqCst) != served);
            served = self.epoch.load(SeqCst);
            self.busy.fetch_add(1, SeqCst);
            // SAFETY: `share` withdraws the job and then waits for `busy` to be zero, so a job that is seen after the
            // increment lives until the decrement.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() }.filter(|job| (thread as u64) < job.threads) {
                job.finish(thread);
            }
            if self.busy.fetch_sub(1, SeqCst) == 1 {
                self.workers_left.notify();
            }
        }
    }
}

fn forget_pool_on_fork() {
    #[cfg(unix)]
    {
        extern "C" fn forget() {
            POOL.store(ptr::null_mut(), SeqCst);
        }
        // SAFETY: the handler only stores to an atomic, which a forked child may do, any number of times.
        unsafe { libc::pthread_atfork(None, None, Some(forget)) };
    }
}

/// A condition variable whose waiters spin first, and which costs no system call while nobody sleeps.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    condition: Condvar,
}

impl Signal {
    fn wait_until(&self, ready: impl Fn() -> bool) {
        let began = Instant::now();
        while began.elapsed() < SPIN {
            for _ in 0..64 {
                if ready() {
                    return;
                }
                std::hint::spin_loop();
            }
        }
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, SeqCst);
        let _guard = self.condition.wait_while(guard, |()| !ready());
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.lock.lock());
            self.condition.notify_all();
        }
    }
}
