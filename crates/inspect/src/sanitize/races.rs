//! Who last touched each address, and whether a new access races with them.

use std::num::NonZeroU32;

use rustc_hash::FxHashMap;
use smalti_ir::{Inst, MemoryOrder, MemoryScope, Op};

use super::order::{Past, Release, Releases};

const PAGE: u64 = 256;

/// One execution of a load, a store or an atomic.
#[derive(Clone, Copy)]
pub struct Event {
    pub program: u64,
    pub inst: Inst,
    time: u32,
}

/// One more than an index into [`Shadow::events`].
type EventId = NonZeroU32;

#[derive(Clone, Copy, Default)]
struct Cell {
    store: Option<EventId>,
    /// Whether that store changed the value. One that did not races with no load.
    changed: bool,
    /// The last atomic that changed it.
    atomic: Option<EventId>,
    /// The first since it was changed, and the last.
    loads: [Option<EventId>; 2],
    released: Option<Release>,
}

/// A live element of an access.
pub struct Touch {
    pub address: u64,
    pub changes: bool,
}

pub struct Shadow {
    /// The bytes of a cell, which divide those of every access.
    grain: u64,
    pages: FxHashMap<u64, usize>,
    last_page: (u64, usize),
    cells: Vec<Cell>,
    events: Vec<Event>,
    releases: Releases,
}

impl Shadow {
    pub fn new(grain: u64) -> Self {
        let (pages, cells, events, releases) = Default::default();
        Self { grain, pages, last_page: (u64::MAX, 0), cells, events, releases }
    }

    fn cell(&mut self, address: u64) -> &mut Cell {
        let number = address >> self.grain.trailing_zeros();
        if self.last_page.0 != number / PAGE {
            let start = *self.pages.entry(number / PAGE).or_insert(self.cells.len());
            self.cells.resize(self.cells.len().max(start + PAGE as usize), Cell::default());
            self.last_page = (number / PAGE, start);
        }
        &mut self.cells[self.last_page.1 + (number % PAGE) as usize]
    }

    fn event(&self, id: EventId) -> Event {
        self.events[id.get() as usize - 1]
    }

    /// Records an access of elements of `bytes` each. Gives each address at which it races, with the other access.
    pub fn record(
        &mut self,
        (program, inst, op): (u64, Inst, &Op),
        bytes: u64,
        touches: &[Touch],
        past: &mut Past,
    ) -> Vec<(u64, Event)> {
        if matches!(op, Op::Load(hints) if hints.volatile) {
            touches.iter().for_each(|touch| self.poll(touch.address, past));
            return Vec::new();
        }
        self.events.push(Event { program, inst, time: self.releases.now() });
        let own = EventId::new(self.events.len() as u32);
        // Neighbours mostly meet the same few events.
        let (mut races, mut ordered) = (Vec::new(), [None; 8]);
        for &Touch { address, changes } in touches {
            let mut rival = None;
            for address in (address..address + bytes).step_by(self.grain as usize) {
                let cell = self.cell(address);
                for id in cell.update(op, own, changes).into_iter().flatten() {
                    let (slot, other) = (&mut ordered[id.get() as usize % 8], self.event(id));
                    if *slot == Some(id) || other.program == program {
                        continue;
                    }
                    if past.includes(other.program, other.time, &self.releases) {
                        *slot = Some(id);
                    } else {
                        rival = rival.or(Some(other));
                    }
                }
            }
            races.extend(rival.map(|rival| (address, rival)));
        }
        // Only now, for an atomic is not ordered by what it acquires itself: it could as well have come first.
        self.synchronize(program, op, touches, past);
        races
    }

    fn synchronize(&mut self, program: u64, op: &Op, touches: &[Touch], past: &mut Past) {
        use MemoryOrder::{Acquire, AcquireRelease};
        let Op::Atomic { order, scope: MemoryScope::Device | MemoryScope::System, .. } = *op else { return };
        let mut found: Vec<_> = touches.iter().filter_map(|touch| self.cell(touch.address).released).collect();
        found.sort_unstable();
        found.dedup();
        if matches!(order, Acquire | AcquireRelease) {
            found.drain(..).for_each(|release| past.acquire(release));
        }
        if matches!(order, MemoryOrder::Release | AcquireRelease) {
            let release = past.release(program, found, &mut self.releases);
            touches.iter().for_each(|touch| self.cell(touch.address).released = Some(release));
        }
    }

    /// A volatile load races with nothing, and is taken to show all that the flag's writer did before.
    fn poll(&mut self, address: u64, past: &mut Past) {
        let Cell { store, atomic, released, .. } = *self.cell(address);
        released.inspect(|&release| past.acquire(release));
        for id in [store, atomic].into_iter().flatten() {
            let Event { program, time, .. } = self.event(id);
            if !past.includes(program, time, &self.releases) {
                past.acquire(self.releases.add(program, time, Vec::new()));
            }
        }
    }
}

impl Cell {
    /// Gives the earlier accesses that this one conflicts with.
    fn update(&mut self, op: &Op, own: Option<EventId>, changes: bool) -> [Option<EventId>; 4] {
        let Self { store, changed, atomic, loads: [first, last], .. } = *self;
        match op {
            Op::Load(_) => {
                self.loads = [first.or(own), own];
                [store.filter(|_| changed), atomic, None, None]
            }
            Op::Store(_) if changes => {
                *self = Self { store: own, changed: true, released: self.released, ..Self::default() };
                [store, atomic, first, last]
            }
            Op::Store(_) => {
                (self.store, self.changed) = (own, false);
                [None; 4]
            }
            _ => {
                self.atomic = if changes { own } else { atomic };
                if changes { [store, first, last, None] } else { [store.filter(|_| changed), None, None, None] }
            }
        }
    }
}
