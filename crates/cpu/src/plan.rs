//! Decides where each tile is computed.
//!
//! A *site* is a place in the program that may become a loop nest: an instruction, or one value that a block yields.
//! A tile that is not kept in the arena is computed, element by element, inside the nests that use it.

use rustc_hash::{FxHashMap, FxHashSet};
use smalti_ir::launch::Oracle;
use smalti_ir::{BinaryOp, Block, Func, Inst, InstData, Op, Shape, Value};

use crate::alias::Aliases;
use crate::index::{self, Axes};

/// Sites are numbered in program order, a region's after that of its instruction.
pub type Site = usize;

/// Index arithmetic with a larger expression tree than this is not repeated at each use.
const MAX_REPEATED_SIZE: u32 = 256;
/// Bounds the emitter's recursion, and the length of a loop's body.
const MAX_FUSED_DEPTH: u32 = 96;
/// A load is not moved past more stores than this, since each may cost a guard at every launch.
const MAX_STORES_PASSED: usize = 8;

#[derive(Default)]
pub struct Plan {
    sites: Vec<SiteData>,
    site_of: FxHashMap<Inst, Site>,
    first_yield: FxHashMap<Block, Site>,
    /// The sites that write memory or order accesses to it.
    effects: Vec<(Site, Inst)>,
    varying: FxHashMap<Value, Axes>,
    /// The sizes of the expression trees of the tiles that are cheap enough to compute at each use.
    cheap: FxHashMap<Value, u32>,
    too_deep: FxHashSet<Value>,
    demands: FxHashMap<Value, Demand>,
    /// The instructions that have no nest of their own.
    fused: FxHashSet<Inst>,
}

struct SiteData {
    block: Block,
    inst: Option<Inst>,
    /// The shape of its nest, if other tiles may be computed there.
    hosts: Option<Shape>,
    /// Tiles that this nest is the first to use, and keeps for later ones.
    guests: Vec<Value>,
}

/// The uses of a tile.
#[derive(Clone, Copy)]
struct Demand {
    first: Site,
    last: Site,
    /// Some use reads an element several times: through a broadcast, or in the several paths of a memory access.
    repeated: bool,
    /// A gather picks from it, so it must be in the arena.
    whole: bool,
    users: u32,
}

impl Demand {
    fn at(site: Site) -> Self {
        Self { first: site, last: site, repeated: false, whole: false, users: 1 }
    }
}

impl Plan {
    pub fn new(func: &Func, oracle: &mut Oracle) -> Self {
        let mut plan = Self::default();
        plan.number(func, func.body, &mut FxHashMap::default());
        let mut aliases = Aliases::new(func, oracle);
        for site in (0..plan.sites.len()).rev() {
            match plan.sites[site] {
                SiteData { inst: Some(inst), .. } => plan.place(func, &mut aliases, inst, site),
                SiteData { block, .. } => {
                    plan.demand(func[block].yields[site - plan.first_yield[&block]], Demand::at(site));
                }
            }
        }
        plan
    }

    pub fn site(&self, inst: Inst) -> Site {
        self.site_of[&inst]
    }

    pub fn block(&self, inst: Inst) -> Block {
        self.sites[self.site(inst)].block
    }

    pub fn is_used_once(&self, value: Value) -> bool {
        self.demands.get(&value).is_some_and(|demand| demand.users == 1)
    }

    pub fn is_fused(&self, inst: Inst) -> bool {
        self.fused.contains(&inst)
    }

    pub fn is_cheap(&self, value: Value) -> bool {
        self.cheap.contains_key(&value)
    }

    pub fn guests(&self, inst: Inst) -> &[Value] {
        &self.sites[self.site(inst)].guests
    }

    /// The last site that reads the tile, or zero.
    pub fn last_use(&self, value: Value) -> Site {
        self.demands.get(&value).map_or(0, |demand| demand.last)
    }

    /// The axes along which the elements of `value` may differ.
    pub fn varying(&self, func: &Func, value: Value) -> Axes {
        self.varying.get(&value).copied().unwrap_or_else(|| index::long_axes(&func.ty(value).shape))
    }

    /// Numbers the sites, and notes what follows from each instruction's operands.
    fn number(&mut self, func: &Func, block: Block, depths: &mut FxHashMap<Value, u32>) {
        for &inst in &func[block].insts {
            let (data, site) = (&func[inst], self.sites.len());
            self.site_of.insert(inst, site);
            self.sites.push(SiteData { block, inst: Some(inst), hosts: None, guests: Vec::new() });
            match data.op {
                Op::Store(_) | Op::Atomic { .. } | Op::Barrier => self.effects.push((site, inst)),
                Op::For | Op::While | Op::If => {
                    data.regions.iter().for_each(|&region| self.number(func, region, depths));
                }
                _ if is_fusible(func, data) => self.describe(func, data, depths),
                _ => {}
            }
        }
        self.first_yield.insert(block, self.sites.len());
        let yields = func[block].yields.iter();
        self.sites.extend(yields.map(|_| SiteData { block, inst: None, hosts: None, guests: Vec::new() }));
    }

    fn describe(&mut self, func: &Func, data: &InstData, depths: &mut FxHashMap<Value, u32>) {
        let result = data.results[0];
        let operands = data.args.iter().fold(0, |axes, &arg| axes | self.varying(func, arg));
        self.varying.insert(result, index::varying(func, data, operands));

        let depth = 1 + data.args.iter().filter_map(|arg| depths.get(arg)).max().unwrap_or(&0);
        let size = 1 + data.args.iter().filter_map(|arg| self.cheap.get(arg)).sum::<u32>();
        if depth > MAX_FUSED_DEPTH {
            self.too_deep.insert(result);
            return;
        }
        depths.insert(result, depth);
        if size <= MAX_REPEATED_SIZE && is_index_arithmetic(func, data) {
            self.cheap.insert(result, size);
        }
    }

    fn demand(&mut self, value: Value, new: Demand) {
        let all = self.demands.entry(value).or_insert(Demand { users: 0, ..new });
        *all = Demand {
            first: all.first.min(new.first),
            last: all.last.max(new.last),
            repeated: all.repeated || new.repeated,
            whole: all.whole || new.whole,
            users: all.users + 1,
        };
    }

    /// Places an instruction, all of whose users have been placed.
    fn place(&mut self, func: &Func, aliases: &mut Aliases, inst: Inst, site: Site) {
        let data = &func[inst];
        let mut passed_on = Demand::at(site);
        if is_fusible(func, data) {
            let result = data.results[0];
            let Some(&demand) = self.demands.get(&result) else {
                self.fused.insert(inst);
                return;
            };
            let shape = &func.ty(result).shape;
            let once = demand.first == demand.last;
            if demand.whole {
                self.sites[site].hosts = Some(shape.clone());
            } else if self.is_cheap(result) {
                self.fused.insert(inst);
                passed_on = demand;
            } else if !demand.repeated
                && !self.too_deep.contains(&result)
                && (once || self.sites[demand.first].hosts.as_ref() == Some(shape))
                && self.can_sink(func, aliases, inst, demand.first)
            {
                self.fused.insert(inst);
                passed_on = Demand::at(demand.first);
                if !once {
                    self.sites[demand.first].guests.insert(0, result);
                }
            } else {
                self.sites[site].hosts = Some(shape.clone());
            }
        } else if matches!(data.op, Op::Store(hints) if !hints.volatile) || matches!(data.op, Op::Reduce { .. }) {
            self.sites[site].hosts = Some(func.ty(data.args[0]).shape.clone());
        }
        for (position, &arg) in data.args.iter().enumerate() {
            let repeated = match data.op {
                Op::Store(hints) => position < 2 || hints.volatile,
                // The last three may run a lane at a time, so their operands are better computed beforehand.
                Op::Broadcast | Op::Load(_) | Op::Atomic { .. } | Op::Scan { .. } | Op::Histogram => true,
                _ => false,
            };
            let whole = matches!(data.op, Op::Gather { .. }) && position == 0;
            self.demand(arg, Demand { repeated: repeated || passed_on.repeated, whole, ..passed_on });
        }
    }

    /// Whether `inst` gives the same result inside the nest at `target`, and runs no more often there.
    fn can_sink(&self, func: &Func, aliases: &mut Aliases, inst: Inst, target: Site) -> bool {
        let site = self.site(inst);
        if self.sites[site].block != self.sites[target].block {
            return false;
        }
        let Op::Load(_) = func[inst].op else { return true };
        let after = |site| self.effects.partition_point(|&(effect, _)| effect <= site);
        let passed = &self.effects[after(site)..after(target)];
        passed.len() <= MAX_STORES_PASSED
            && passed.iter().all(|&(_, effect)| {
                matches!(func[effect].op, Op::Store(_))
                    && aliases.are_disjoint(func[inst].args[0], func[effect].args[0])
            })
    }
}

/// Whether it gives a tile of which any element can be computed alone.
fn is_fusible(func: &Func, data: &InstData) -> bool {
    let by_element = match data.op {
        Op::Const(_) | Op::Iota | Op::Broadcast | Op::Permute(_) | Op::Gather { .. } => true,
        Op::Reshape => index::keeps_long_axes(func, data),
        Op::Load(hints) => !hints.volatile,
        _ => data.op.is_elementwise(),
    };
    by_element && !func.ty(data.results[0]).is_scalar()
}

/// Whether it is of the kind that addresses and masks are made of, which accesses must be able to see through.
fn is_index_arithmetic(func: &Func, data: &InstData) -> bool {
    match data.op {
        Op::Load(_) | Op::Gather { .. } | Op::Binary(BinaryOp::UMulHigh) => false,
        // With a constant it makes a permutation. Otherwise it is more likely part of a hash.
        Op::Binary(BinaryOp::Xor) => data.args.iter().any(|&arg| func.constant(arg).is_some()),
        Op::Const(_) | Op::Broadcast | Op::Reshape | Op::Permute(_) => true,
        _ => data.args.iter().chain(&data.results).all(|&value| !func.ty(value).elem.is_float()),
    }
}
