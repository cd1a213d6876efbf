//! A warp's work on the tensor cores: 16 rows of A times all of B, as an `mma.sync` or as a quarter of a WGMMA.

use std::sync::LazyLock;

use smalti_num::Scalar;

use super::fault::Outcome;
use super::machine::Machine;
use super::memory::Shared;
use super::order::Agent;
use super::registers::{LANES, Lanes, Mask, Registers};
use super::shadow::{Accessor, CHUNK, Kind};
use crate::{Inst, Operand, Swizzle, Wgmma};

const WARP_ROWS: usize = 16;

/// The 32 bytes along K of one row of A, or one column of B.
type Line = [u8; 32];

/// A matrix descriptor, with its fields in bytes.
struct Descriptor {
    start: u32,
    leading: u32,
    stride: u32,
    swizzle: Swizzle,
}

impl Descriptor {
    fn decode(bits: u64) -> Outcome<Self> {
        const FIELDS: u64 = 0xc000_3fff_3fff_3fff;
        ensure!(
            bits & !FIELDS == 0,
            Invalid,
            "the matrix descriptor {bits:#x} has a base offset or a reserved bit set"
        );
        let field = |at: u32| ((bits >> at) as u32 & 0x3fff) << 4;
        let swizzle = [Swizzle::None, Swizzle::Bytes128, Swizzle::Bytes64, Swizzle::Bytes32][(bits >> 62) as usize];
        Ok(Self { start: field(0), leading: field(16), stride: field(32), swizzle })
    }

    /// Where the first or second half of a line is, when K is contiguous.
    fn k_major(&self, line: u32, half: u32) -> u32 {
        let between_halves = if self.swizzle == Swizzle::None { self.leading } else { 16 };
        let row = line / 8 * self.stride + line % 8 * self.swizzle.row_bytes();
        self.swizzle.apply(self.start + row + half * between_halves)
    }

    /// Where element `k` of the lines `8 * group..8 * group + 8` is, when M or N is contiguous.
    fn mn_major(&self, group: u32, k: u32) -> u32 {
        let (between_rows, between_halves) = match self.swizzle {
            Swizzle::None => (self.stride, self.leading),
            _ => (self.leading, self.stride),
        };
        let row_bytes = self.swizzle.row_bytes();
        let across = 16 * group / row_bytes * between_rows + 16 * group % row_bytes;
        self.swizzle.apply(self.start + across + k / 8 * between_halves + k % 8 * row_bytes)
    }

    /// Fills `lines` with those of the matrix from `first`, a multiple of 8, on.
    fn read(&self, transposed: bool, first: u32, lines: &mut [Line], shared: &mut Shared, by: Accessor) -> Outcome {
        // A descriptor's addresses are in its own block, and leave out the rank.
        let window = shared.base & 0xff00_0000;
        if transposed {
            for (group, lines) in (first / 8..).zip(lines.chunks_mut(8)) {
                for k in 0..16 {
                    let mut chunk = [0; CHUNK];
                    shared.read_or_poison(by, window + self.mn_major(group, k as u32), &mut chunk)?;
                    for (line, element) in lines.iter_mut().zip(chunk.chunks(2)) {
                        line[2 * k..][..2].copy_from_slice(element);
                    }
                }
            }
        } else {
            for (number, line) in (first..).zip(lines) {
                for (half, into) in (0..).zip(line.chunks_mut(CHUNK)) {
                    shared.read_or_poison(by, window + self.k_major(number, half), into)?;
                }
            }
        }
        Ok(())
    }
}

/// A word of a lane holds four bytes of line `lane / 4`, from byte `4 * (lane % 4)` on, of a block of 8 lines by 16
/// bytes. The blocks of successive words go down the lines, and then along K.
fn read_fragment(fragment: &[Operand], registers: &Registers, lines: &mut [Line]) {
    let down = lines.len() / 8;
    for (word, &operand) in fragment.iter().enumerate() {
        for (lane, bits) in registers.read(operand).into_iter().enumerate() {
            let place = &mut lines[lane / 4 + 8 * (word % down)][4 * (lane % 4) + 16 * (word / down)..][..4];
            place.copy_from_slice(&(bits as u32).to_le_bytes());
        }
    }
}

/// The elements of `lines` with K outermost. An `f32` holds any of them, and any sum of 32 products of I8, exactly.
fn decode(ty: Scalar, lines: &[Line]) -> Vec<f32> {
    fn table(ty: Scalar) -> Vec<f32> {
        (0..1 << ty.bits()).map(|bits| ty.to_f64(bits) as f32).collect()
    }
    static F16: LazyLock<Vec<f32>> = LazyLock::new(|| table(Scalar::F16));
    static E4M3: LazyLock<Vec<f32>> = LazyLock::new(|| table(Scalar::F8E4M3));
    static E5M2: LazyLock<Vec<f32>> = LazyLock::new(|| table(Scalar::F8E5M2));
    fn gather<const BYTES: usize>(lines: &[Line], value: impl Fn([u8; BYTES]) -> f32) -> Vec<f32> {
        let mut values = Vec::with_capacity(32 / BYTES * lines.len());
        (0..32 / BYTES).for_each(|k| values.extend(lines.iter().map(|line| value(line.as_chunks().0[k]))));
        values
    }
    match ty {
        Scalar::I8 => gather(lines, |[byte]| f32::from(byte as i8)),
        Scalar::F8E4M3 => gather(lines, |[byte]| E4M3[usize::from(byte)]),
        Scalar::F8E5M2 => gather(lines, |[byte]| E5M2[usize::from(byte)]),
        Scalar::F16 => gather(lines, |bytes| F16[usize::from(u16::from_le_bytes(bytes))]),
        Scalar::BF16 => gather(lines, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
        // tf32 ignores the low 13 bits.
        _ => gather(lines, |bytes| f32::from_bits(u32::from_le_bytes(bytes) & !0x1fff)),
    }
}

/// Row-major, 16 by `n`.
fn multiply(a: &[f32], b: &[f32], n: usize) -> Vec<f32> {
    let mut product = vec![0.0; WARP_ROWS * n];
    for (a, b) in a.chunks(WARP_ROWS).zip(b.chunks(n)) {
        for (&a, sums) in a.iter().zip(product.chunks_mut(n)) {
            sums.iter_mut().zip(b).for_each(|(sum, &b)| *sum += a * b);
        }
    }
    product
}

/// Adds to each lane the element of `product` that its accumulator number `word` stands for.
fn accumulate(operands: Scalar, product: &[f32], word: usize, addends: Lanes) -> Lanes {
    std::array::from_fn(|lane| {
        let (row, column) = (lane / 4 + 8 * (word / 2 % 2), 8 * (word / 4) + 2 * (lane % 4) + word % 2);
        let (old, term) = (addends[lane] as u32, product[row * (product.len() / WARP_ROWS) + column]);
        match operands {
            Scalar::I8 => old.wrapping_add_signed(term as i32).into(),
            _ => (f32::from_bits(old) + term).to_bits().into(),
        }
    })
}

impl Machine<'_> {
    pub(super) fn wgmma(&mut self, index: usize, mma: Wgmma, inst: &Inst) -> Outcome {
        let uniform = |input: usize, what| self.warps[index].registers.uniform(inst.inputs[input], Mask::ALL, what);
        let fragment = if inst.inputs.len() > 3 { &inst.inputs[2..] } else { &[] };
        let (keep, b) = (uniform(0, "whether to keep the accumulators")?, uniform(1, "the descriptor of B")?);
        let a = if fragment.is_empty() { Some(uniform(2, "the descriptor of A")?) } else { None };
        self.join_collective(index, [keep, b, a.unwrap_or(0)])?;
        let event = self.issue_on_shared(index, Agent::Wgmmas(index));
        self.lend_registers(index, event, inst, fragment)?;

        let (warp, n) = (&mut self.warps[index], mma.n as usize);
        let (shared, by) =
            (&mut self.blocks[warp.rank].shared, Accessor { event, past: &warp.past, kind: Kind::ProxyRead });
        let (mut rows, mut columns) = ([Line::default(); WARP_ROWS], vec![Line::default(); n]);
        let first_row = (WARP_ROWS * (warp.number % 4)) as u32;
        match a {
            Some(a) => Descriptor::decode(a)?.read(mma.a_transposed, first_row, &mut rows, shared, by)?,
            None => read_fragment(fragment, &warp.registers, &mut rows),
        }
        Descriptor::decode(b)?.read(mma.b_transposed, 0, &mut columns, shared, by)?;
        let product = multiply(&decode(mma.a, &rows), &decode(mma.b, &columns), n);

        for (word, &reg) in inst.outputs.iter().enumerate() {
            let addends = if keep != 0 { warp.registers.read(Operand::Reg(reg)) } else { [0; LANES] };
            warp.registers.write(reg, 0, Mask::ALL, &accumulate(mma.a, &product, word, addends));
        }
        Ok(())
    }

    pub(super) fn mma(&mut self, index: usize, [a, b]: [Scalar; 2], inst: &Inst) {
        let registers = &mut self.warps[index].registers;
        let (mut rows, mut columns) = ([Line::default(); WARP_ROWS], [Line::default(); 8]);
        read_fragment(&inst.inputs[..4], registers, &mut rows);
        read_fragment(&inst.inputs[4..6], registers, &mut columns);
        let product = multiply(&decode(a, &rows), &decode(b, &columns), columns.len());
        let sums = [0, 1, 2, 3].map(|word| accumulate(a, &product, word, registers.read(inst.inputs[6 + word])));
        inst.outputs.iter().zip(sums).for_each(|(&reg, sums)| registers.write(reg, 0, Mask::ALL, &sums));
    }
}
