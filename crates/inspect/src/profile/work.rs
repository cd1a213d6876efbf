//! The arithmetic and the bytes of a launch, counted on a sample of its programs.

use rustc_hash::FxHashMap;
use smalti_ir::launch::PlainLaunch;
use smalti_ir::{Access, DotPrecision, Func, Inst, Monitor, Op, Scalar, Shape, Type, interpret_program};

use super::{owner, sectors};
use crate::origin::Origins;
use crate::{Place, accesses, element_bytes, place, program, programs, writes};

/// Effort counts about one for each element computed. Past the first, no program starts; at the second, one stops.
const EFFORT: [u64; 2] = [20_000_000, 1_500_000_000];
const MOST_PAIRS: u64 = 64;
/// The trips after which a loop that polls memory is taken to wait for a program that is not running.
const MOST_POLLS: u32 = 1000;
/// How many of an access's tiles have their addresses studied.
const STUDIED_TILES: u32 = 16;

/// Counts are for the whole launch.
#[derive(Default)]
pub struct Work {
    /// The programs that were run.
    pub sampled: u64,
    /// Why they did not run to their end. The counts then mean nothing.
    pub failure: Option<String>,
    /// Each dot's place, the type of its operands, its M, N and K, and its operations.
    pub dots: Vec<(Place, String, [u32; 3], f64)>,
    /// Of other float arithmetic, where an FMA is two.
    pub flops: f64,
    pub sites: Vec<Site>,
    /// The largest tile of floats, with where it is first made and its bytes.
    pub largest_tile: Option<(Place, Shape, u64)>,
}

/// A load, a store or an atomic.
pub struct Site {
    pub place: Place,
    pub writes: bool,
    pub is_atomic: bool,
    /// The pointer argument that it reaches, if any.
    pub tensor: Option<usize>,
    /// The arguments that its addresses and its mask are computed from.
    pub operands: Vec<usize>,
    pub shape: Shape,
    pub element_bytes: u64,
    pub bytes: f64,
    /// The sectors that some of its tiles touched, and the fewest that would have held them.
    pub sectors: [u64; 2],
    /// The least bytes between two neighbours in a tile that differ.
    pub step: Option<u64>,
    candidates: Vec<usize>,
    tiles: u32,
}

/// # Safety
///
/// The launch's allocations are host memory, which may be read, and written where the function writes through an
/// argument. Nothing else is touched.
pub unsafe fn work(func: &Func, launch: &PlainLaunch) -> Work {
    let (func, total) = (&without_printing(func), programs(launch.grid));
    let origins = Origins::of(func);
    let site = |inst| Site {
        place: place(func, inst),
        writes: writes(func, inst),
        is_atomic: matches!(func[inst].op, Op::Atomic { .. }),
        tensor: None,
        operands: origins.operands(inst),
        shape: func.ty(func[inst].args[0]).shape.clone(),
        element_bytes: element_bytes(func, inst),
        bytes: 0.0,
        sectors: [0; 2],
        step: None,
        candidates: origins.pointers(inst).arguments,
        tiles: 0,
    };
    let sites = accesses(func).map(|inst| (inst, site(inst))).collect();
    let mut counter = Counter { func, launch, sites, runs: FxHashMap::default(), effort: 0, polled: false, polls: 0 };
    let mut work = Work { largest_tile: largest_tile(func), ..Work::default() };
    for pair in sample(total) {
        for number in pair {
            (work.sampled, counter.polls) = (work.sampled + 1, 0);
            // SAFETY: the caller's promise, and the counter masks off all else.
            let outcome = unsafe { interpret_program(func, launch, program(launch.grid, number), &mut counter) };
            work.failure = work.failure.or(outcome.err().map(|error| error.message));
        }
        if counter.effort > EFFORT[0] || work.failure.is_some() {
            break;
        }
    }
    let scale = total as f64 / work.sampled as f64;
    for inst in func.insts_within(func.body) {
        let Some(&runs) = counter.runs.get(&inst) else { continue };
        let (data, flops) = (&func[inst], scale * runs as f64 * flops(func, inst) as f64);
        if let Op::Dot(precision) = data.op {
            let (a, b) = (func.ty(data.args[0]), func.ty(data.args[1]));
            let sizes = [a.shape[a.rank() - 2], b.shape[b.rank() - 1], a.shape[a.rank() - 1]];
            let is_tf32 = (a.elem, precision) == (Scalar::F32, DotPrecision::Tf32);
            work.dots.push((place(func, inst), if is_tf32 { "tf32".into() } else { a.elem.to_string() }, sizes, flops));
        } else {
            work.flops += flops;
        }
        let site = counter.sites.remove(&inst).filter(|site| site.bytes > 0.0);
        work.sites.extend(site.map(|site| Site { bytes: site.bytes * scale, ..site }));
    }
    work
}

/// Programs from all over the grid, each with its mirror image. So if their length rises evenly with an id, as in
/// causal attention, every pair has the mean length.
fn sample(programs: u64) -> impl Iterator<Item = impl Iterator<Item = u64>> {
    fn gcd(a: u64, b: u64) -> u64 {
        if b == 0 { a } else { gcd(b, a % b) }
    }
    let pairs = programs.div_ceil(2);
    let step = ((pairs as f64 * 0.618) as u64..).find(|&step| gcd(step, pairs) == 1).unwrap_or(1);
    (1..=pairs.min(MOST_PAIRS)).map(move |at| {
        let low = (u128::from(at) * u128::from(step) % u128::from(pairs)) as u64;
        std::iter::once(low).chain(Some(programs - 1 - low).filter(|&high| high != low))
    })
}

fn without_printing(func: &Func) -> Func {
    let mut quiet = func.clone();
    let regions = func.insts_within(func.body).into_iter().flat_map(|inst| func[inst].regions.clone());
    for block in regions.chain([func.body]) {
        quiet[block].insts.retain(|&inst| !matches!(func[inst].op, Op::Print { .. }));
    }
    quiet
}

fn largest_tile(func: &Func) -> Option<(Place, Shape, u64)> {
    let bytes = |ty: &Type| ty.elements() as u64 * u64::from(ty.elem.bytes());
    let is_computed = |inst: &Inst| !matches!(func[*inst].op, Op::Const(_) | Op::Broadcast | Op::For | Op::While);
    let tiles = func.insts_within(func.body).into_iter().filter(is_computed);
    let tiles = tiles.filter_map(|inst| Some((inst, func.ty(*func[inst].results.first()?))));
    let (inst, ty) = tiles.filter(|(_, ty)| ty.elem.is_float()).rev().max_by_key(|(_, ty)| bytes(ty))?;
    Some((place(func, inst), ty.shape.clone(), bytes(ty)))
}

fn flops(func: &Func, inst: Inst) -> u64 {
    let data = &func[inst];
    let Some(ty) = data.results.first().map(|&result| func.ty(result)) else { return 0 };
    let each = match data.op {
        Op::Dot(_) => 2 * u64::from(func.ty(data.args[0]).shape[ty.rank() - 1]),
        Op::Reduce { .. } | Op::Scan { .. } => {
            let each: u64 = func[data.regions[0]].insts.iter().map(|&inner| flops(func, inner)).sum();
            return each * func.ty(data.args[0]).elements() as u64;
        }
        Op::Fma => 2,
        Op::Unary(_) | Op::Binary(_) => ty.elem.is_float().into(),
        _ => 0,
    };
    each * ty.elements() as u64
}

struct Counter<'a> {
    func: &'a Func,
    launch: &'a PlainLaunch,
    sites: FxHashMap<Inst, Site>,
    runs: FxHashMap<Inst, u64>,
    effort: u64,
    polled: bool,
    polls: u32,
}

impl Monitor for Counter<'_> {
    fn executes(&mut self, inst: Inst) -> Result<(), String> {
        let data = &self.func[inst];
        *self.runs.entry(inst).or_default() += 1;
        let elements = data.results.iter().chain(&data.args).map(|&value| self.func.ty(value).elements()).max();
        self.effort += 32 + elements.unwrap_or(0) as u64;
        self.effort += if matches!(data.op, Op::Dot(_)) { flops(self.func, inst) / 32 } else { 0 };
        if self.effort > EFFORT[1] { Err("is too long to count".into()) } else { Ok(()) }
    }

    fn repeats(&mut self, _: Inst) -> Result<(), String> {
        self.polls += u32::from(std::mem::take(&mut self.polled));
        if self.polls > MOST_POLLS { Err("waits for another".into()) } else { Ok(()) }
    }

    fn accesses(&mut self, access: &Access) -> Option<Vec<u64>> {
        let (site, op) = (self.sites.get_mut(&access.inst)?, &self.func[access.inst].op);
        self.polled |= site.is_atomic || matches!(op, Op::Load(hints) if hints.volatile);
        let live = || access.pointers.iter().zip(access.mask).filter(|(_, mask)| **mask != 0).map(|(at, _)| *at);
        let first = live().next()?;
        site.bytes += (live().count() as u64 * site.element_bytes) as f64;
        if site.tiles < STUDIED_TILES {
            let [touched, least] = sectors(live(), site.element_bytes);
            site.sectors = [site.sectors[0] + touched, site.sectors[1] + least];
            site.step = site.step.into_iter().chain(least_step(access, &site.shape)).min();
            site.tensor = site.tensor.or(owner(self.launch, &site.candidates, first));
            site.tiles += 1;
        }
        // A loaded pointer leads to the arrays themselves, or to a GPU's memory.
        let known = site.candidates.iter().filter_map(|&at| self.launch.allocations.get(at)?.clone());
        let known: Vec<_> = known.map(|all| all.start..(all.end + 1).saturating_sub(site.element_bytes)).collect();
        let is_known = |address: &u64| known.iter().any(|starts| starts.contains(address));
        Some(access.pointers.iter().zip(access.mask).map(|(at, mask)| mask & u64::from(is_known(at))).collect())
    }
}

fn least_step(access: &Access, shape: &[u32]) -> Option<u64> {
    let along = |axis: usize| {
        let (size, pitch) = (shape[axis] as usize, shape[axis + 1..].iter().product::<u32>() as usize);
        let has_next =
            move |at: &usize| at / pitch % size + 1 < size && access.mask[*at] & access.mask[at + pitch] != 0;
        (0..access.mask.len()).filter(has_next).map(move |at| access.pointers[at].abs_diff(access.pointers[at + pitch]))
    };
    (0..shape.len()).flat_map(along).filter(|&step| step > 0).min()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_small_grid_is_sampled_whole_and_a_large_one_evenly() {
        for programs in 1..=128 {
            let mut all: Vec<_> = super::sample(programs).flatten().collect();
            all.sort_unstable();
            assert!(all.into_iter().eq(0..programs));
        }
        assert!(super::sample(1 << 20).all(|pair| pair.sum::<u64>() == (1 << 20) - 1));
    }
}
