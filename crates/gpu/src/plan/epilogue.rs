//! Decides which stores of accumulators go through shared memory and TMA, and which dots go in passes.

use smalti_ir::{Inst, MemoryHints, Op};

use super::layouts::Layouts;
use super::mma::{Mma, SLAB_ROWS};
use super::tma::Transfer;
use super::{Planner, alias};
use crate::options::Feature;
use crate::panels::Panels;
use crate::structure::{MaskFactors, Use};

#[derive(Clone, Debug)]
pub struct TmaStore {
    /// The dot whose layout the value has.
    pub mma: Mma,
    /// One chunk of the staging area: a slab's rows of one panel.
    pub chunk: Panels,
    pub transfer: Transfer,
    /// With these, a warpgroup's part goes by TMA only if the factor in registers is true all over it.
    pub factors: Option<MaskFactors>,
}

impl TmaStore {
    pub fn is_certain(&self) -> bool {
        self.transfer.is_certain() && self.factors.is_none()
    }

    /// Of one warpgroup.
    pub fn chunks(&self) -> u32 {
        self.mma.slabs * self.mma.columns / self.chunk.columns
    }
}

impl Planner<'_, '_> {
    /// `None` for a store that does not hold a WGMMA's result, or that has a remark on why not.
    pub fn tma_store(&mut self, store: Inst, layouts: &Layouts) -> Option<TmaStore> {
        let data = &self.func[store];
        (data.op == Op::Store(MemoryHints::default()) && self.options.allows(Feature::TmaStore)).then_some(())?;
        let layout = layouts.of(data.args[2]).filter(|&layout| self.dots.values().any(|mma| mma.layout == *layout))?;
        let mma =
            self.structure.insts.iter().filter_map(|inst| self.dots.get(inst)).find(|mma| mma.layout == *layout)?;
        self.stage_store(store, mma.clone(), layouts)
            .map_err(|why| self.remark(store, format!("no TMA store: {why}")))
            .ok()
    }

    fn stage_store(&mut self, store: Inst, mma: Mma, layouts: &Layouts) -> Result<TmaStore, String> {
        let (func, structure) = (self.func, self.structure);
        let args = &func[store].args;
        self.view(store)?;
        let factors = structure.mask_factors(store).filter(|_| layouts.of(args[1]) == Some(&mma.layout));
        if !structure.is_formula(args[0]) || !structure.is_formula(args[1]) && factors.is_none() {
            return Err("its address or mask depends on a tile in registers".into());
        }
        let elem = func.ty(args[2]).elem;
        let all = Panels::new(elem, &[SLAB_ROWS, mma.columns], 1).filter(|panels| panels.row_bytes() >= 32);
        let all = all.ok_or("its rows are not a multiple of 32 bytes")?;
        let chunk = Panels { columns: all.panel_columns, ..all };
        // Nothing waits for the copy to land, so nothing that follows may depend on it.
        let ours = self.accesses.iter().find(|access| access.inst == store).expect("a store is an access");
        for other in self.accesses.iter().filter(|other| other.inst != store) {
            if (other.writes || structure.may_precede(store, other.inst)) && alias::may_alias(self.oracle, ours, other)
            {
                return Err(format!("the access on line {} may touch the same memory", func[other.inst].loc.line));
            }
        }
        let transfer = self.transfer(store, &chunk, SLAB_ROWS, mma.padded_rows() > mma.shape.m)?;
        Ok(TmaStore { transfer, mma, chunk, factors })
    }

    /// For a tall dot that starts from zero and is folded into a carried tile, the instructions that fold it.
    ///
    /// Running the dot and these slab by slab needs scratch accumulators for one slab only.
    pub fn passes(&self, dot: Inst, layouts: &Layouts) -> Option<Vec<Inst>> {
        let (func, structure, mma) = (self.func, self.structure, &self.dots[&dot]);
        (self.options.allows(Feature::Passes) && mma.slabs > 1 && func.constant(func[dot].args[2]) == Some(0))
            .then_some(())?;
        let block = structure.block_of(dot);
        let (mut tail, mut value) = (Vec::new(), func[dot].results[0]);
        while let &[Use::Arg(user, _)] = structure.uses(value)
            && func[user].op.is_elementwise()
            && structure.block_of(user) == block
            && layouts.of(func[user].results[0]) == Some(&mma.layout)
        {
            tail.push(user);
            value = func[user].results[0];
        }
        // The dot moves down to the last of them, so only arithmetic may lie between.
        let between = &structure.insts[structure.span(dot).end..structure.span(*tail.last()?).start];
        let is_clear = between.iter().all(|&inst| func[inst].op.is_pure() && !matches!(func[inst].op, Op::Dot(_)));
        (is_clear && structure.uses(value).iter().any(|used| matches!(used, Use::Yield(..)))).then_some(tail)
    }
}
