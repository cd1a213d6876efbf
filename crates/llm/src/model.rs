//! The queue of requests, and the threads of the replicas that take from it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use smalti_runtime::catch_panics;

use crate::runner::Runner;
use crate::scheduler::{Limits, Scheduler};
use crate::sequence::{Letter, Sequence};
use crate::{Error, Finish, Listener, Options, Refusal, Request, Result};

/// A replica's thread compiles kernels, so it has as much as a main thread.
const STACK_BYTES: usize = 8 << 20;

/// A loaded model. Dropping it cancels what is left, and waits for the steps under way.
pub struct Model {
    shared: Arc<Shared>,
    runners: Vec<Arc<Mutex<Runner>>>,
    threads: Vec<JoinHandle<()>>,
    /// The most requests that may be unfinished.
    capacity: usize,
    max_length: usize,
    vocabulary: usize,
}

/// Dropping it cancels the request, whose pages are free after the step under way.
#[derive(Debug)]
pub struct Ticket(Arc<AtomicBool>);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// One replica's state after its last step.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Statistics {
    pub device: String,
    /// Why it has stopped, if it has.
    pub failure: Option<String>,
    pub pages: u64,
    /// Those that no sequence holds.
    pub free_pages: u64,
    /// Those of the free that keep a prefix.
    pub cached_pages: u64,
    pub running: u64,
    /// The sequences that wait to resume.
    pub preempted: u64,
    /// This and the rest count from the start.
    pub steps: u64,
    pub prompt_tokens: u64,
    /// Those of the prompts that were in the cache.
    pub shared_tokens: u64,
    pub generated_tokens: u64,
    pub preemptions: u64,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Sequence>,
    unfinished: usize,
    replicas: Vec<Seat>,
    is_closing: bool,
}

/// What the others know of a replica.
struct Seat {
    statistics: Statistics,
    /// Whether it turned down the last request that it was offered.
    is_full: bool,
}

impl Seat {
    fn load(&self) -> usize {
        (self.statistics.running + self.statistics.preempted) as usize
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    /// Empties the queue of those that `ends` picks.
    fn end_waiting(&mut self, ends: impl Fn(&Sequence) -> bool, finish: &Finish) -> Vec<Letter> {
        if !self.waiting.iter().any(&ends) {
            return Vec::new();
        }
        let (ended, kept): (VecDeque<_>, _) = std::mem::take(&mut self.waiting).into_iter().partition(ends);
        self.waiting = kept;
        self.unfinished -= ended.len();
        ended.into_iter().map(|sequence| sequence.end(finish.clone())).collect()
    }

    /// The sequences for each replica that has room, if they were spread evenly. There is such a replica.
    fn fair_share(&self) -> usize {
        let loads = self.replicas.iter().filter(|seat| !seat.is_full).map(Seat::load);
        (self.waiting.len() + loads.clone().sum::<usize>()).div_ceil(loads.count())
    }

    /// The first replica's failure, if all have failed.
    fn failure(&self) -> Option<&String> {
        let mut failures = self.replicas.iter().map(|seat| seat.statistics.failure.as_ref());
        failures.clone().all(|failure| failure.is_some()).then(|| failures.next())??
    }
}

impl Model {
    pub(crate) fn start(runners: Vec<Runner>, options: &Options, max_length: u64, vocabulary: u64) -> Result<Self> {
        let batches: u64 = runners.iter().map(|runner| runner.sizes.max_batch).sum();
        let mut model = Self {
            shared: Arc::new(Shared { state: Mutex::default(), changed: Condvar::new() }),
            runners: Vec::new(),
            threads: Vec::new(),
            capacity: batches.saturating_add(options.max_queue) as usize,
            max_length: max_length as usize,
            vocabulary: vocabulary as usize,
        };
        for (index, runner) in runners.into_iter().enumerate() {
            let (sizes, runner) = (runner.sizes, Arc::new(Mutex::new(runner)));
            let scheduler = Scheduler::new(Limits {
                pages: sizes.pages as usize,
                sequences: sizes.max_batch as usize,
                step_tokens: sizes.step_tokens as usize,
                logit_rows: sizes.logit_rows as usize,
                shares_prefixes: options.prefix_sharing,
            });
            let statistics = Statistics { device: sizes.target.to_string(), ..scheduler.statistics() };
            lock(&model.shared.state).replicas.push(Seat { statistics, is_full: false });
            let replica = Replica { index, shared: model.shared.clone(), runner: runner.clone(), scheduler };
            let thread = thread::Builder::new().name(format!("replica {index}")).stack_size(STACK_BYTES);
            let thread = thread.spawn(|| replica.serve());
            model.threads.push(thread.map_err(|error| Error::Memory(format!("cannot start a thread: {error}")))?);
            model.runners.push(runner);
        }
        Ok(model)
    }

    /// Compiles the kernels and builds the graphs of all batch sizes now, so that no request waits for them.
    pub fn warm_up(&self) -> Result<()> {
        self.runners.iter().try_for_each(|runner| catch_panics(|| lock(runner).warm_up())?)
    }

    /// Takes all of the requests or none.
    pub fn submit(&self, requests: Vec<(Request, Listener)>) -> Result<Vec<Ticket>, Refusal> {
        let checked = |(request, listener)| Sequence::new(request, listener, self.max_length, self.vocabulary);
        let sequences = requests.into_iter().map(checked).collect::<Result<Vec<_>, _>>()?;
        if sequences.len() > self.capacity {
            let reason = format!("asks for {} sequences, and the queue holds {}", sequences.len(), self.capacity);
            return Err(Refusal::Invalid { field: "n", reason });
        }
        let mut state = lock(&self.shared.state);
        let letters = state.end_waiting(Sequence::is_cancelled, &Finish::Cancelled);
        let outcome = match state.failure() {
            Some(failure) => Err(Refusal::Unavailable(failure.clone())),
            None if state.unfinished + sequences.len() > self.capacity => Err(Refusal::QueueFull),
            None => {
                let tickets = sequences.iter().map(|sequence| Ticket(sequence.cancelled.clone())).collect();
                state.unfinished += sequences.len();
                state.waiting.extend(sequences);
                self.shared.changed.notify_all();
                Ok(tickets)
            }
        };
        drop(state);
        letters.into_iter().for_each(Letter::deliver);
        outcome
    }

    /// The most tokens of a prompt and its answer: the least of the model's limit, the option and the cache.
    pub fn max_length(&self) -> usize {
        self.max_length
    }

    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// Of each replica.
    pub fn statistics(&self) -> Vec<Statistics> {
        lock(&self.shared.state).replicas.iter().map(|seat| seat.statistics.clone()).collect()
    }

    /// The requests that no replica has taken yet.
    pub fn waiting(&self) -> usize {
        lock(&self.shared.state).waiting.len()
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        lock(&self.shared.state).is_closing = true;
        self.shared.changed.notify_all();
        // A listener may have held the last reference to the model.
        let others = self.threads.drain(..).filter(|it| it.thread().id() != thread::current().id());
        others.for_each(|thread| drop(thread.join()));
    }
}

struct Replica {
    index: usize,
    shared: Arc<Shared>,
    runner: Arc<Mutex<Runner>>,
    scheduler: Scheduler,
}

impl Replica {
    fn serve(mut self) {
        let failure =
            catch_panics(|| self.run()).unwrap_or_else(|panic| Err(panic.into())).err().map(|it| it.to_string());
        let finish = failure.clone().map_or(Finish::Cancelled, Finish::Failed);
        self.scheduler.end_where(|_| true, &finish);
        let shared = self.shared.clone();
        let mut state = lock(&shared.state);
        self.report(&mut state);
        let seat = &mut state.replicas[self.index];
        (seat.statistics.failure, seat.is_full) = (failure, true);
        let is_last = state.is_closing || state.failure().is_some();
        let letters = state.end_waiting(|_| is_last, &finish);
        drop(state);
        shared.changed.notify_all();
        self.scheduler.outbox.drain(..).chain(letters).for_each(Letter::deliver);
    }

    fn run(&mut self) -> Result<()> {
        while self.take_requests() {
            let letters = std::mem::take(&mut self.scheduler.outbox);
            let deliver = || letters.into_iter().for_each(Letter::deliver);
            let chunks = self.scheduler.chunks();
            if chunks.is_empty() {
                deliver();
                continue;
            }
            let outcomes = lock(&self.runner).step(&chunks, deliver)?;
            self.scheduler.advance(outcomes);
        }
        Ok(())
    }

    /// Waits until there is something to compute or to deliver. It is false once the model is dropped.
    fn take_requests(&mut self) -> bool {
        self.scheduler.make_room();
        let shared = self.shared.clone();
        let mut state = lock(&shared.state);
        while !state.is_closing {
            self.scheduler.outbox.extend(state.end_waiting(Sequence::is_cancelled, &Finish::Cancelled));
            state.replicas[self.index].is_full = false;
            self.report(&mut state);
            let share = state.fair_share();
            while self.scheduler.load() < share
                && let Some(sequence) = state.waiting.pop_front()
            {
                if let Some(refused) = self.scheduler.admit(sequence) {
                    state.waiting.push_front(refused);
                    state.replicas[self.index].is_full = true;
                    break;
                }
            }
            self.report(&mut state);
            if self.scheduler.load() > 0 || !self.scheduler.outbox.is_empty() {
                return true;
            }
            state = shared.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        false
    }

    fn report(&mut self, state: &mut State) {
        state.unfinished -= std::mem::take(&mut self.scheduler.ended);
        let statistics = &mut state.replicas[self.index].statistics;
        *statistics = Statistics { device: std::mem::take(&mut statistics.device), ..self.scheduler.statistics() };
    }
}
