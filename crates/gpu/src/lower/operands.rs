//! Brings a dot's operands to where the tensor cores read them: a ring's slot, registers, or scratch space.

use std::ops::Range;

use smalti_ir::Inst;
use smalti_simt::{self as simt, Operand, RegClass};

use super::wgmma::Flight;
use super::{Lower, Role};
use crate::code::TRUE;
use crate::layout::Layout;
use crate::panels::Panels;
use crate::plan::mma;
use crate::structure::Use;

/// An operand in shared memory.
#[derive(Clone)]
pub struct Resident {
    pub address: Operand,
    pub panels: Panels,
    pub is_transposed: bool,
    scratch: Option<Range<u32>>,
}

pub enum Input {
    Shared(Resident),
    /// Four words for each step of each slab.
    Fragments(Vec<Operand>),
}

impl Lower<'_> {
    pub(super) fn inputs(&mut self, dot: Inst) -> ([Input; 2], Flight) {
        let mut flight = Flight {
            result: self.func[dot].results[0],
            accumulators: Vec::new(),
            channels: Vec::new(),
            releases: Vec::new(),
            scratch: Vec::new(),
            reads_registers: false,
        };
        let inputs = [0, 1].map(|side| {
            if let Some((channel, resident)) = self.ring_operand(dot, side) {
                flight.channels.push(channel);
                Input::Shared(resident)
            } else if let Some(layout) = self.fragment_layout(dot, side) {
                flight.reads_registers = true;
                Input::Fragments(self.fragments(dot, &layout))
            } else if let Some(resident) = self.staged.get(&(dot, side)) {
                Input::Shared(resident.clone())
            } else {
                let resident = self.stage(dot, side);
                flight.scratch.extend(resident.scratch.clone());
                Input::Shared(resident)
            }
        });
        for range in &flight.scratch {
            self.touch_scratch(range, false);
        }
        (inputs, flight)
    }

    fn ring_operand(&self, dot: Inst, side: usize) -> Option<(usize, Resident)> {
        let source = mma::source(self.func, dot, side);
        let &(channel, address) = self.in_ring.get(&source.value)?;
        let panels = self.ring_panels(dot, side)?;
        Some((channel, Resident { address, panels, is_transposed: panels.inner != source.k_axis, scratch: None }))
    }

    /// How an operand lies in its ring, if WGMMA reads it there.
    fn ring_panels(&self, dot: Inst, side: usize) -> Option<Panels> {
        let source = mma::source(self.func, dot, side);
        let load = self.plan.ring_loads().find(|load| self.func[load.inst].results[0] == source.value)?;
        self.plan.dots[&dot].can_read(side, &load.panels, source.k_axis).then_some(load.panels)
    }

    /// The layout of an operand's fragments, if it stays in registers.
    pub(super) fn fragment_layout(&self, dot: Inst, side: usize) -> Option<Layout> {
        let (value, layout) = (self.func[dot].args[side], self.plan.dots[&dot].fragment_layout()?);
        let source = mma::source(self.func, dot, side).value;
        let is_there =
            self.structure.is_formula(value) || source == value && layout.registers_from(&self.home(value)).is_some();
        (side == 0 && is_there).then_some(layout)
    }

    pub(super) fn fragments(&mut self, dot: Inst, layout: &Layout) -> Vec<Operand> {
        let value = self.func[dot].args[0];
        // A WGMMA owns its fragments until it is done, so it gets copies of any that other work may read meanwhile.
        let is_shared = self
            .structure
            .uses(value)
            .iter()
            .any(|used| matches!(used, Use::Arg(user, side) if *side > 0 || !self.plan.dots.contains_key(user)));
        let regs = self.registers(value, layout);
        let word = |pair| {
            let word = self.code.pack(self.func.ty(value).elem, pair)[0];
            if is_shared { Operand::Reg(self.code.copy(RegClass::B32, word)) } else { word }
        };
        regs.chunks(2).map(word).collect()
    }

    /// Writes an operand to scratch space, with whichever axis contiguous its registers favour.
    fn stage(&mut self, dot: Inst, side: usize) -> Resident {
        let (value, mma) = (self.func[dot].args[side], &self.plan.dots[&dot]);
        let (ty, layout, k_axis) = (self.func.ty(value), self.home(value), 1 - side);
        let shape = if side == 0 { [mma.padded_rows(), ty.shape[1]] } else { [ty.shape[0], ty.shape[1]] };
        let along = |inner| Panels::new(ty.elem, &shape, inner).filter(|panels| mma.can_read(side, panels, k_axis));
        let transposed = along(side).filter(|_| layout.run(side) > layout.run(k_axis));
        let panels = transposed.or_else(|| along(k_axis)).expect("K is a multiple of 32 bytes");
        let regs = self.registers(value, &layout);
        let range = self.scratch.allocate(panels.bytes(), 1024);
        let address = self.scratch_address(&range);
        self.touch_scratch(&range, true);
        self.write_shared(ty.elem, &regs, &layout, panels.inner, &|code, at| (panels.address(code, address, at), TRUE));
        self.code.order(simt::Op::FenceAsyncProxy);
        Resident { address, panels, is_transposed: panels.inner != k_axis, scratch: Some(range) }
    }

    /// Stages or packs, ahead of a loop, the operands that it does not change. Returns those that were staged.
    pub(super) fn prepare_operands(&mut self, outer: Inst) -> Vec<(Inst, usize)> {
        let (structure, plan) = (self.structure, self.plan);
        let inside = structure.insts[structure.span(outer)].iter().copied();
        let dots: Vec<Inst> =
            inside.filter(|&inst| plan.dots.contains_key(&inst) && self.slice.insts.contains(inst)).collect();
        let mut staged = Vec::new();
        for (dot, side) in dots
            .into_iter()
            .filter(|_| self.role == Role::Consumer)
            .flat_map(|dot| [(dot, 0), (dot, 1)])
            .collect::<Vec<_>>()
        {
            let varies = structure.is_defined_inside(mma::source(self.func, dot, side).value, outer);
            if varies || self.staged.contains_key(&(dot, side)) || self.ring_panels(dot, side).is_some() {
                continue;
            }
            if let Some(layout) = self.fragment_layout(dot, side) {
                self.fragments(dot, &layout);
            } else if !plan.architecture.is_amd() {
                let resident = self.stage(dot, side);
                resident.scratch.iter().for_each(|range| self.touch_scratch(range, false));
                self.staged.insert((dot, side), resident);
                staged.push((dot, side));
            }
        }
        staged
    }

    pub(super) fn discard_operands(&mut self, staged: Vec<(Inst, usize)>) {
        for key in staged {
            let scratch = self.staged.remove(&key).and_then(|resident| resident.scratch);
            scratch.iter().for_each(|range| self.give_back(range));
        }
    }

    pub(super) fn give_back(&mut self, range: &Range<u32>) {
        self.touch_scratch(range, false);
        self.scratch.free(range);
    }
}
