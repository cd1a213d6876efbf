//! Lets programs wait for each other, though only one runs at a time.
//!
//! Programs start in ascending order and run to their end, unless they poll memory in vain. Such a program keeps its
//! thread and gives up its turn, to one that memory has changed for since, or else to the next that has not started.
//! No choice is left to the system, so every run is the same.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, Scope, Thread, ThreadId};

const MOST_WAITING: usize = 1024;
/// With no change to memory, and no program left to start.
const MOST_IDLE_TURNS: u32 = 20_000;

pub struct Queue {
    programs: std::ops::Range<u64>,
    /// Each with the count of changes that it has seen.
    waiting: VecDeque<(Thread, u64)>,
    running: ThreadId,
    changes: u64,
    idle_turns: u32,
    is_stopped: bool,
}

/// The right to run, and with it the state that all programs share.
pub struct Turn<'scope, 'env, T> {
    shared: &'env Mutex<(Queue, T)>,
    /// None only while it waits.
    guard: Option<MutexGuard<'env, (Queue, T)>>,
    scope: &'scope Scope<'scope, 'env>,
    run: &'env Run<'env, T>,
}

type Run<'a, T> = dyn Fn(u64, &mut Turn<T>) + Sync + 'a;

/// Calls `run` with the number of each program.
pub fn take_turns<T: Send>(programs: u64, state: T, run: &Run<T>) -> T {
    let (programs, waiting, running) = (0..programs, VecDeque::new(), thread::current().id());
    let shared =
        Mutex::new((Queue { programs, waiting, running, changes: 0, idle_turns: 0, is_stopped: false }, state));
    thread::scope(|scope| Turn { shared: &shared, guard: None, scope, run }.work());
    shared.into_inner().unwrap_or_else(PoisonError::into_inner).1
}

impl<T: Send> Turn<'_, '_, T> {
    fn held(&mut self) -> &mut (Queue, T) {
        self.guard.as_mut().expect("only a waiting thread lacks the lock")
    }

    pub fn state(&mut self) -> &mut T {
        &mut self.held().1
    }

    /// How often memory has been changed.
    pub fn changes(&mut self) -> u64 {
        self.held().0.changes
    }

    pub fn note_change(&mut self) {
        let queue = &mut self.held().0;
        (queue.changes, queue.idle_turns) = (queue.changes + 1, 0);
    }

    /// No program starts after this, and none waits.
    pub fn stop(&mut self) {
        self.held().0.is_stopped = true;
    }

    fn work(mut self) {
        self.await_turn();
        while let Some(program) = Some(&mut self.held().0).filter(|it| !it.is_stopped).and_then(|it| it.programs.next())
        {
            (self.run)(program, &mut self);
        }
    }

    fn await_turn(&mut self) {
        self.guard = None;
        loop {
            let guard = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
            if guard.0.running == thread::current().id() {
                self.guard = Some(guard);
                return;
            }
            drop(guard);
            thread::park();
        }
    }

    /// Lets others run. An error says why this program's wait will never end.
    pub fn wait(&mut self) -> Result<(), String> {
        let (shared, scope, run) = (self.shared, self.scope, self.run);
        let queue = &mut self.held().0;
        let has_news = queue.waiting.front().is_some_and(|&(_, seen)| seen != queue.changes);
        queue.idle_turns += u32::from(queue.programs.is_empty());
        if queue.is_stopped || queue.idle_turns > MOST_IDLE_TURNS {
            return Err("waits for ever: no program changes what this loop polls".into());
        }
        if has_news || queue.programs.is_empty() {
            queue.waiting.push_back((thread::current(), queue.changes));
            queue.pass_on();
        } else if queue.waiting.len() < MOST_WAITING {
            let work = move || Turn { shared, guard: None, scope, run }.work();
            let next = thread::Builder::new().spawn_scoped(scope, work);
            queue.running = next.map_err(|error| format!("cannot wait for another: {error}"))?.thread().id();
            queue.waiting.push_back((thread::current(), queue.changes));
        } else {
            return Err(format!("waits with {MOST_WAITING} others, which is the most that the sanitizer runs at once"));
        }
        self.await_turn();
        Ok(())
    }
}

impl Queue {
    fn pass_on(&mut self) {
        if let Some((next, _)) = self.waiting.pop_front() {
            self.running = next.id();
            next.unpark();
        }
    }
}

impl<T> Drop for Turn<'_, '_, T> {
    fn drop(&mut self) {
        if let Some(guard) = &mut self.guard {
            guard.0.is_stopped |= thread::panicking();
            guard.0.pass_on();
        }
    }
}
