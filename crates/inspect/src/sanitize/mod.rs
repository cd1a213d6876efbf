//! Runs a launch on the interpreter, and finds accesses outside tensors, offsets that overflow, and races.
//!
//! `docs/sanitizer.md` says what counts as each.

mod extent;
mod order;
mod races;
mod report;
mod turns;

use std::ops::Range;

use rustc_hash::FxHashMap;
use smalti_ir::launch::{Launch, PlainLaunch};
use smalti_ir::{Access, AtomicOp, Error, Func, Inst, Monitor, Op, Value, interpret_program};
use smalti_opt::widen::Indices;

use self::extent::Extent;
pub use self::extent::Layout;
use self::order::Past;
use self::races::{Shadow, Touch};
use self::report::Culprit;
pub use self::report::{Finding, Kind};
use self::turns::{Turn, take_turns};
use crate::origin::Origins;
use crate::{accesses, element_bytes, program, programs, writes};

/// No system maps the first page.
const FIRST_VALID_ADDRESS: u64 = 4096;

/// Runs every program of a valid function. `layouts` are by argument; one without is taken to own its allocation.
///
/// An element outside its tensor is reported and left out, so the launch goes on. The error is what stopped it, if
/// anything did.
///
/// # Safety
///
/// As for [`smalti_ir::interpret`].
pub unsafe fn run(func: &Func, launch: &PlainLaunch, layouts: &[Option<Layout>]) -> (Vec<Finding>, Option<Error>) {
    let subject = Subject::new(func, launch, layouts);
    let shared = subject.sites.iter().filter(|(_, site)| site.may_race);
    let grain = shared.map(|(&inst, _)| element_bytes(func, inst)).min().unwrap_or(1);
    let state = State { shadow: Shadow::new(grain), findings: Vec::new(), error: None };
    let state = take_turns(programs(launch.grid), state, &|number, turn| {
        let mut checker = Checker { subject: &subject, turn, number, past: Past::default(), polls: Polls::default() };
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { interpret_program(func, launch, program(launch.grid, number), &mut checker) } {
            turn.state().error.get_or_insert(error);
            turn.stop();
        }
    });
    (state.findings.into_iter().map(|(_, finding)| finding).collect(), state.error)
}

/// All that stays the same during a launch.
struct Subject<'a> {
    func: &'a Func,
    launch: &'a PlainLaunch,
    layouts: &'a [Option<Layout>],
    /// By argument.
    extents: Vec<Option<Extent>>,
    sites: FxHashMap<Inst, Site>,
    indices: Indices,
}

/// A load, a store or an atomic.
struct Site {
    /// The arguments that it may reach, of those with an extent.
    tensors: Vec<usize>,
    /// It may also reach memory that we know nothing of.
    is_open: bool,
    /// Something writes memory that it may reach.
    may_race: bool,
}

impl<'a> Subject<'a> {
    fn new(func: &'a Func, launch: &'a PlainLaunch, layouts: &'a [Option<Layout>]) -> Self {
        let extent = |argument: usize| {
            let whole = launch.allocation(argument)?;
            let own =
                layouts.get(argument).and_then(Option::as_ref).map(|it| Extent::of(launch.arguments[argument], it));
            let fits = |own: &Extent| own.span.is_empty() || whole.start <= own.span.start && own.span.end <= whole.end;
            Some(own.filter(fits).unwrap_or(Extent::dense(whole)))
        };
        let (extents, origins): (Vec<_>, _) = ((0..func.params.len()).map(extent).collect(), Origins::of(func));
        let site = |inst| {
            let origin = origins.pointers(inst);
            let tensors: Vec<_> = origin.arguments.iter().copied().filter(|&at| extents[at].is_some()).collect();
            (inst, Site { is_open: origin.is_open || tensors.len() < origin.arguments.len(), tensors, may_race: false })
        };
        let mut sites: FxHashMap<_, _> = accesses(func).map(site).collect();
        let reach = |site: &Site| -> Vec<Range<u64>> {
            let spans = site.tensors.iter().filter_map(|&at| Some(extents[at].as_ref()?.span.clone()));
            spans.chain(site.is_open.then_some(0..u64::MAX)).collect()
        };
        let written: Vec<_> =
            sites.iter().filter(|(inst, _)| writes(func, **inst)).flat_map(|it| reach(it.1)).collect();
        for site in sites.values_mut() {
            site.may_race = reach(site).iter().any(|a| written.iter().any(|b| a.start < b.end && b.start < a.end));
        }
        Self { func, launch, layouts, extents, sites, indices: Indices::of(func) }
    }

    fn extent(&self, tensor: usize) -> &Extent {
        self.extents[tensor].as_ref().expect("a site lists only tensors with an extent")
    }

    fn allows(&self, site: &Site, address: u64, bytes: u64) -> bool {
        site.tensors.iter().any(|&tensor| self.extent(tensor).holds(address, bytes))
            || site.is_open && (FIRST_VALID_ADDRESS..1 << 63).contains(&address)
    }
}

struct State {
    shadow: Shadow,
    findings: Vec<((Kind, Inst), Finding)>,
    error: Option<Error>,
}

impl State {
    fn report(&mut self, kind: Kind, inst: Inst, describe: impl FnOnce() -> Finding) {
        let known = self.findings.iter().position(|(key, _)| *key == (kind, inst));
        let at = known.unwrap_or_else(|| {
            self.findings.push(((kind, inst), describe()));
            self.findings.len() - 1
        });
        self.findings[at].1.count += 1;
    }
}

/// What tells a loop that waits from one that works.
#[derive(Default)]
struct Polls {
    /// The sum of the addresses that this trip has polled.
    addresses: u64,
    /// That of the trip before, with the count of changes to memory at its end.
    last: (u64, u64),
}

/// Follows one program.
struct Checker<'a, 'scope, 'env> {
    subject: &'a Subject<'a>,
    turn: &'a mut Turn<'scope, 'env, State>,
    number: u64,
    past: Past,
    polls: Polls,
}

impl Checker<'_, '_, '_> {
    /// Whether an element that is inside its tensor gives memory a new value.
    fn changes(&self, access: &Access, element: usize, bytes: u64) -> bool {
        let (func, value) = (self.subject.func, access.values[element]);
        let old = || {
            let mut old = [0; 8];
            // SAFETY: the kernel is about to write these bytes, which `run`'s caller vouches for.
            unsafe { (access.pointers[element] as *const u8).copy_to(old.as_mut_ptr(), bytes as usize) };
            u64::from_le_bytes(old)
        };
        match func[access.inst].op {
            Op::Store(_) => old() != value,
            Op::Atomic { op: AtomicOp::CompareExchange, .. } => old() == access.expected[element] && old() != value,
            Op::Atomic { op, .. } => op.apply(func.ty(func[access.inst].args[2]).elem, old(), value) != old(),
            _ => false,
        }
    }
}

impl Monitor for Checker<'_, '_, '_> {
    fn is_index(&self, value: Value) -> bool {
        self.subject.indices.contains(value)
    }

    fn accesses(&mut self, access: &Access) -> Option<Vec<u64>> {
        let (subject, inst, program) = (self.subject, access.inst, self.number);
        let (site, op, bytes) = (&subject.sites[&inst], &subject.func[inst].op, element_bytes(subject.func, inst));
        let culprit = |address| Culprit { program, inst, address };
        let (mut narrowed, mut touches) = (None, Vec::new());
        for (element, &address) in access.pointers.iter().enumerate().filter(|&(at, _)| access.mask[at] != 0) {
            let overflow = access.overflow(element);
            // Nothing says that a wrapped address from a loaded pointer is memory at all.
            let is_allowed = subject.allows(site, address, bytes) && !(site.is_open && overflow.is_some());
            if let Some(arithmetic) = overflow {
                self.turn.state().report(Kind::Overflow, inst, || subject.overflow(culprit(address), site, arithmetic));
            } else if !is_allowed {
                self.turn.state().report(Kind::OutOfBounds, inst, || subject.out_of_bounds(culprit(address), site));
            }
            if !is_allowed {
                narrowed.get_or_insert_with(|| access.mask.to_vec())[element] = 0;
            } else if site.may_race {
                touches.push(Touch { address, changes: self.changes(access, element, bytes) });
            }
        }
        if matches!(op, Op::Atomic { .. }) || matches!(op, Op::Load(hints) if hints.volatile) {
            self.polls.addresses = access.pointers.iter().fold(self.polls.addresses, |sum, &at| sum.wrapping_add(at));
        }
        if touches.iter().any(|touch| touch.changes) {
            self.turn.note_change();
        }
        if !touches.is_empty() && programs(subject.launch.grid) > 1 {
            let state = self.turn.state();
            for (address, other) in state.shadow.record((program, inst, op), bytes, &touches, &mut self.past) {
                state.report(Kind::Race, inst, || subject.race(culprit(address), site, other));
            }
        }
        narrowed
    }

    fn repeats(&mut self, _: Inst) -> Result<(), String> {
        let now = (std::mem::take(&mut self.polls.addresses), self.turn.changes());
        if now.0 != 0 && std::mem::replace(&mut self.polls.last, now) == now { self.turn.wait() } else { Ok(()) }
    }
}
