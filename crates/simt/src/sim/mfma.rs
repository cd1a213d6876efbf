//! A wavefront's work on AMD's matrix cores.

use smalti_num::Scalar;

use super::registers::Registers;
use crate::{Inst, Operand};

const SIDE: usize = 16;

/// The rows of a, or the columns of b. An `f32` holds any of their elements exactly.
fn lines(ty: Scalar, words: &[Operand], registers: &Registers) -> [Vec<f32>; SIDE] {
    std::array::from_fn(|line| {
        let words =
            (line..4 * SIDE).step_by(SIDE).flat_map(|lane| words.iter().map(move |&it| registers.lane(it, lane)));
        let elements = |word: u64| (0..32).step_by(ty.bits() as usize).map(move |at| ty.truncate(word >> at));
        words.flat_map(elements).map(|bits| ty.to_f64(bits) as f32).collect()
    })
}

pub fn mfma([a, b]: [Scalar; 2], inst: &Inst, registers: &mut Registers) {
    let (operands, addends) = inst.inputs.split_at(inst.inputs.len() - 4);
    let (of_a, of_b) = operands.split_at(operands.len() / 2);
    let (rows, columns) = (lines(a, of_a, registers), lines(b, of_b, registers));
    let sums: [[u64; 4 * SIDE]; 4] = std::array::from_fn(|word| {
        std::array::from_fn(|lane| {
            let terms = rows[lane / SIDE * 4 + word].iter().zip(&columns[lane % SIDE]);
            let old = registers.lane(addends[word], lane) as u32;
            u64::from(match a {
                Scalar::I8 => terms.fold(old, |sum, (x, y)| sum.wrapping_add_signed((x * y) as i32)),
                _ => terms
                    .fold(f32::from_bits(old), |sum, (&x, &y)| (f64::from(x) * f64::from(y) + f64::from(sum)) as f32)
                    .to_bits(),
            })
        })
    });
    inst.outputs.iter().zip(sums).for_each(|(&reg, sums)| registers.get_mut(reg).copy_from_slice(&sums));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Op, Reg, RegClass};

    /// The coordinates that these bits of a number add up to.
    fn sum(bases: &[[usize; 2]], number: usize) -> [usize; 2] {
        let set = bases.iter().enumerate().filter(|(bit, _)| number >> bit & 1 == 1);
        set.fold([0; 2], |all, (_, base)| [all[0] + base[0], all[1] + base[1]])
    }

    /// The layouts are those that Triton 3.6 prints for gfx942 and gfx90a, from `gluon.language.to_linear_layout` of an
    /// `AMDMFMALayout` and of its operands. Each gives the bits of an element's number in a lane, then those of the lane.
    #[test]
    fn fragments_lie_as_in_triton() {
        let sums = [[1, 0], [2, 0], [0, 1], [0, 2], [0, 4], [0, 8], [4, 0], [8, 0]];
        let four = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0], [8, 0], [0, 4], [0, 8]];
        let eight = [[0, 1], [0, 2], [0, 4], [1, 0], [2, 0], [4, 0], [8, 0], [0, 8], [0, 16]];
        let one = [[1, 0], [2, 0], [4, 0], [8, 0], [0, 1], [0, 2]];
        let cases: [(_, &[_]); 5] = [
            (Scalar::F16, &four),
            (Scalar::I8, &four),
            (Scalar::I8, &eight),
            (Scalar::F8E4M3Fnuz, &eight),
            (Scalar::F32, &one),
        ];
        for (ty, of_a) in cases {
            // b's layout is a's, transposed.
            let element =
                |side: usize, [line, k]: [usize; 2]| ((line * (3 + side) + k * k + line * k) % 13) as f64 - 6.0;
            let (each, per_word) = (1 << (of_a.len() - 6), 4 / ty.bytes() as usize);
            let (words, mut registers) = (each / per_word, Registers::new(&[RegClass::B32; 8], 64));
            for (side, number) in (0..2).flat_map(|side| (0..64 * each).map(move |number| (side, number))) {
                let (lane, place) = (number / each, number % each);
                let word = &mut registers.get_mut(Reg((4 + side * words + place / per_word) as u32))[lane];
                let below = if place % per_word == 0 { 0 } else { *word };
                *word =
                    below | ty.from_f64(element(side, sum(of_a, number))) << (place % per_word * ty.bits() as usize);
            }
            let operands = (4..4 + 2 * words as u32).map(|number| Operand::Reg(Reg(number)));
            let (outputs, inputs) = ((0..4).map(Reg).collect(), operands.chain([Operand::Imm(0); 4]).collect());
            let inst = Inst { op: Op::Mfma { a: ty, b: ty }, outputs, inputs, guard: None, source: Default::default() };
            mfma([ty; 2], &inst, &mut registers);
            for number in 0..256 {
                let ([row, column], got) = (sum(&sums, number), registers.get(Reg(number as u32 % 4))[number / 4]);
                let exact: f64 = (0..4 * each).map(|k| element(0, [row, k]) * element(1, [column, k])).sum();
                assert_eq!(if ty == Scalar::I8 { Scalar::I32 } else { Scalar::F32 }.to_f64(got), exact, "{ty}");
            }
        }
    }
}
