//! Dots on AMD's matrix cores. Each wavefront does its 16 rows of a slab, 16 columns at a time.
//!
//! MFMA wants K contiguous in both operands, and no load from shared memory transposes. So operands are transposed as
//! they are written. K may come in any order that is the same for both, which lets one load feed several MFMAs.

use std::ops::Range;

use smalti_ir::{BinaryOp, Inst, Op, Scalar};
use smalti_simt::{self as simt, Operand, Reg, RegClass, Space};

use super::Lower;
use crate::code::{Code, TRUE, Words, imm, plain};
use crate::layout::Layout;
use crate::plan::mma::{GROUP_WARPS, SLAB_ROWS};

/// The side of one MFMA, and the lanes that share a line of it.
const SIDE: u32 = 16;
const LANES_ON_A_LINE: u32 = 4;
/// The 32 banks of shared memory, once round.
const BANK_BYTES: u32 = 128;

/// How an operand lies in shared memory: K is cut into panels, in which the lines follow one another.
#[derive(Clone, Copy)]
struct Lines {
    count: u32,
    line_bytes: u32,
    /// What a lane loads at once. The units of a line are permuted, so that those of 16 lines lie in different banks.
    unit: u32,
    /// Neighbouring lanes write lines that are far apart, so every 16 lines get another permutation.
    is_transposed: bool,
}

impl Lines {
    fn panel_bytes(self) -> u32 {
        self.count * self.line_bytes
    }

    fn offset(self, code: &mut Code, line: Operand, byte: Operand) -> Operand {
        let (panel, within) = (code.quotient(byte, self.line_bytes), code.remainder(byte, self.line_bytes));
        let round = code.quotient(line, BANK_BYTES / self.line_bytes);
        let block = if self.is_transposed { code.quotient(line, SIDE) } else { imm(0) };
        let twist = code.int(BinaryOp::Xor, Scalar::I32, round, block);
        let twist = code.remainder(twist, self.line_bytes / self.unit);
        let twist = code.scale_add(twist, self.unit, imm(0));
        let within = code.int(BinaryOp::Xor, Scalar::I32, within, twist);
        let within_panel = code.scale_add(line, self.line_bytes, within);
        code.scale_add(panel, self.panel_bytes(), within_panel)
    }
}

/// An operand that goes through shared memory.
struct Passing {
    side: usize,
    /// Its registers, with those that follow one another along K first.
    layout: Layout,
    regs: super::Regs,
    lines: Lines,
}

impl Lower<'_> {
    pub(super) fn mfma(&mut self, dot: Inst) {
        let (data, mma) = (&self.func[dot], &self.plan.dots[&dot]);
        let initial = self.registers(data.args[2], &mma.layout);
        let sums: Vec<Reg> = initial.iter().map(|&value| self.code.copy(RegClass::B32, value)).collect();
        let fragments = self.fragment_layout(dot, 0).map(|layout| self.fragments(dot, &layout));
        let passing = self.passing_operands(dot, fragments.is_some());

        let (depth, Lines { line_bytes, unit, .. }) = (mma.shape.k * mma.shape.elem.bytes(), passing[0].lines);
        let panel_bytes: u32 = passing.iter().map(|operand| operand.lines.panel_bytes()).sum();
        let at_once = (self.operand_bytes() / panel_bytes).max(1) * line_bytes;
        for start in (0..depth).step_by(at_once as usize) {
            let part = start..depth.min(start + at_once);
            let places: Vec<_> = passing.iter().map(|operand| self.write_lines(dot, operand, &part)).collect();
            places.iter().for_each(|place| self.touch_scratch(place, false));
            if part.end == depth {
                self.start_following_loads(dot);
            }
            for byte in part.step_by((LANES_ON_A_LINE * unit) as usize) {
                let mut read = |at: usize| self.read_lines(dot, &passing[at], &places[at], byte - start);
                let rows = match &fragments {
                    Some(words) => {
                        words.chunks(depth as usize / 16).map(|slab| slab[byte as usize / 16..][..2].into()).collect()
                    }
                    None => read(0),
                };
                let columns = read(passing.len() - 1);
                self.multiply_blocks(dot, &rows, &columns, &sums);
            }
            places.iter().for_each(|place| self.scratch.free(place));
        }
        self.bound[data.results[0]] = Some(sums.into_iter().map(Operand::Reg).collect());
    }

    /// Lowers ahead of the MFMAs the loads that directly follow the dot, and their addresses. The operands' registers
    /// are free by now, and the loads have all of the dot's time to arrive.
    fn start_following_loads(&mut self, dot: Inst) {
        let (func, result) = (self.func, self.func[dot].results[0]);
        let is_movable = |&&inst: &&Inst| {
            let data = &func[inst];
            let is_address = data.op.is_pure() && data.results.iter().all(|&value| !self.structure.is_placed(value));
            let is_load = matches!(data.op, Op::Load(hints) if !hints.volatile);
            (is_address || is_load) && data.regions.is_empty() && !data.args.contains(&result)
        };
        let after = func[self.structure.block_of(dot)].insts.iter().skip_while(|&&inst| inst != dot).skip(1);
        let early: Vec<Inst> = after.take_while(is_movable).copied().collect();
        let source = self.code.source;
        for inst in early {
            if self.slice.insts.remove(inst) {
                self.locate(inst);
                self.inst(inst);
            }
        }
        self.code.source = source;
    }

    fn passing_operands(&mut self, dot: Inst, has_fragments: bool) -> Vec<Passing> {
        let (args, shape) = (&self.func[dot].args, self.plan.dots[&dot].shape);
        let (sides, counts) = (usize::from(has_fragments)..2, [shape.m, shape.n]);
        let layouts = [0, 1].map(|side| self.home(args[side]).along(1 - side));
        let mut line_bytes = 1 << (shape.k * shape.elem.bytes()).trailing_zeros().min(BANK_BYTES.ilog2());
        while line_bytes > 32 && counts[sides.clone()].iter().sum::<u32>() * line_bytes > self.operand_bytes() {
            line_bytes /= 2;
        }
        let has_long_runs = |side: usize| layouts[side].run(1 - side) * shape.elem.bytes() >= 16;
        let unit = if !has_fragments && line_bytes >= 64 && has_long_runs(0) && has_long_runs(1) { 16 } else { 8 };
        let pass = |side: usize| {
            let layout = layouts[side].clone();
            let lines = Lines { count: counts[side], line_bytes, unit, is_transposed: layout.threads[0].is_on(side) };
            Passing { side, regs: self.registers(args[side], &layout), layout, lines }
        };
        sides.map(pass).collect()
    }

    /// Writes the bytes `part` of each line to new scratch space.
    fn write_lines(&mut self, dot: Inst, operand: &Passing, part: &Range<u32>) -> Range<u32> {
        let Passing { side, ref layout, ref regs, lines } = *operand;
        let elem = self.func.ty(self.func[dot].args[side]).elem;
        let place = self.scratch.allocate(lines.count * part.len() as u32, BANK_BYTES);
        let base = self.scratch_address(&place);
        let base = self.code.int(BinaryOp::Sub, Scalar::I32, base, imm(lines.count * part.start));
        let (run, owner) = (layout.run(1 - side).min(lines.unit / elem.bytes()) as usize, self.is_owner(layout));
        self.touch_scratch(&place, true);
        for (at, elements) in self.coordinates(layout).iter().step_by(run).zip(regs.chunks(run)) {
            let byte = self.code.scale_add(at[1 - side], elem.bytes(), imm(0));
            let is_early = self.code.is_below(byte, part.start);
            let conditions = [self.code.not(is_early), self.code.is_below(byte, part.end), self.is_inside(layout, at)];
            let guard = conditions.into_iter().fold(owner, |all, one| self.code.both(all, one));
            let offset = lines.offset(self.code, at[side], byte);
            let address = self.code.add(base, offset);
            self.code.store(plain(Space::Shared), guard, elem, address, elements);
        }
        place
    }

    /// This lane's unit, from `byte` on, of each block of 16 lines that its wavefront needs.
    fn read_lines(&mut self, dot: Inst, operand: &Passing, place: &Range<u32>, byte: u32) -> Vec<Words> {
        let (mma, lines) = (&self.plan.dots[&dot], operand.lines);
        let [top, left] = self.group_origin(mma);
        let warp = self.code.remainder(self.warp, GROUP_WARPS);
        let (first, blocks, apart) = match operand.side {
            0 => (self.code.scale_add(warp, SIDE, top), mma.slabs, SLAB_ROWS),
            _ => (left, mma.columns / SIDE, SIDE),
        };
        let (line, along) = (self.code.remainder(self.thread, SIDE), self.code.quotient(self.thread, SIDE));
        let (first, along) = (self.code.add(first, line), self.code.remainder(along, LANES_ON_A_LINE));
        let (byte, base) = (self.code.scale_add(along, lines.unit, imm(byte)), self.scratch_address(place));
        let read = |block: u32| {
            let mut line = self.code.add(first, imm(block * apart));
            if operand.side == 0 && mma.padded_rows() > lines.count {
                // Padding reads the last row, and its sums go nowhere.
                line = self.code.int(BinaryOp::UMin, Scalar::I32, line, imm(lines.count - 1));
            }
            let offset = lines.offset(self.code, line, byte);
            let address = self.code.add(base, offset);
            self.code.load(plain(Space::Shared), TRUE, Scalar::I32, address, &[imm(0); 4][..lines.unit as usize / 4])
        };
        (0..blocks).map(read).collect()
    }

    /// Successive MFMAs add to different sums, so none waits for the one before.
    fn multiply_blocks(&mut self, dot: Inst, rows: &[Words], columns: &[Words], sums: &[Reg]) {
        let [left, right] = [0, 1].map(|side| self.func.ty(self.func[dot].args[side]).elem);
        let words = self.plan.architecture.mfma_words(left) as usize;
        for word in (0..rows[0].len()).step_by(words) {
            let blocks = rows.iter().flat_map(|row| columns.iter().map(move |column| [column, row]));
            for (operands, sums) in blocks.zip(sums.chunks(4)) {
                let operands = operands.into_iter().flat_map(|operand| operand[word..][..words].iter().copied());
                let inputs: Words = operands.chain(sums.iter().copied().map(Operand::Reg)).collect();
                self.code.emit(TRUE, simt::Op::Mfma { a: right, b: left }, sums, &inputs);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use smalti_simt::Architecture;

    use super::*;

    /// Whether these accesses of one unit each, which fill the banks once, miss one another.
    fn are_apart(lines: Lines, accesses: impl Iterator<Item = (u32, u32)>) -> bool {
        let mut code = Code::new(Architecture::Gfx942);
        let bank = |(line, unit)| match lines.offset(&mut code, imm(line), imm(unit * lines.unit)) {
            Operand::Imm(offset) => offset as u32 % BANK_BYTES / lines.unit,
            Operand::Reg(_) => unreachable!("constants fold"),
        };
        accesses.map(bank).fold(0u32, |all, bank| all | 1 << bank).count_ones() == BANK_BYTES / lines.unit
    }

    #[test]
    fn neighbouring_lanes_use_different_banks() {
        for (line_bytes, unit) in [(128, 16), (64, 16), (128, 8), (64, 8), (32, 8)] {
            for (is_transposed, first) in [(false, 0), (false, 48), (true, 16), (true, 112)] {
                let lines = Lines { count: 128, line_bytes, unit, is_transposed };
                assert!(are_apart(lines, (first..first + BANK_BYTES / unit).map(|line| (line, 3))));
            }
        }
        // Each lane holds 8 lines of a transposed 16-bit operand, and all write their third.
        let lines = Lines { count: 128, line_bytes: 128, unit: 8, is_transposed: true };
        assert!(are_apart(lines, (0..16).map(|lane| (8 * lane + 2, 5))));
    }
}
