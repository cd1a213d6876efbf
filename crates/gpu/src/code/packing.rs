//! Elements to and from the words that memory, shuffles and tensor cores move.
//!
//! Every element has a register of its own. Packing what was just unpacked gives the word back, and packing two
//! fresh roundings gives one paired rounding, so tiles of narrow types cost no more than their words.

use smallvec::SmallVec;
use smalti_num::{BinaryOp, CastOp, CompareOp, Scalar};
use smalti_simt::{Access, Op, Operand, Reg, RegClass, ShuffleMode, Space};

use super::{Code, TRUE, imm};
use Operand::Imm;

pub type Words = SmallVec<[Operand; 16]>;

/// The size of the words that hold `count` elements, a power of two.
fn word_bytes(ty: Scalar, count: usize) -> u32 {
    (ty.bytes() * count as u32).min(4).max(ty.bytes())
}

fn word_class(bytes: u32) -> RegClass {
    match bytes {
        1 | 2 => RegClass::B16,
        4 => RegClass::B32,
        _ => RegClass::B64,
    }
}

impl Code {
    pub(super) fn bits16(&mut self, op: BinaryOp, a: Operand, b: Operand) -> Operand {
        match (a, b) {
            (Imm(a), Imm(b)) => Imm(op.apply(Scalar::I16, a, b)),
            _ => self.pure(Op::Binary(op, Scalar::I16), &[a, b], RegClass::B16),
        }
    }

    /// The word that `half` was unpacked from, and 0 for its low half or 1 for its high one.
    pub(super) fn half_of(&self, half: Operand) -> Option<(Operand, usize)> {
        let Operand::Reg(reg) = half else { return None };
        match &self.register(reg).definition {
            Some((Op::Unpack, inputs, position)) => Some((inputs[0], *position)),
            _ => None,
        }
    }

    /// Likewise for a byte of a B16.
    fn byte_of(&self, byte: Operand) -> Option<(Operand, usize)> {
        match self.definition(byte)? {
            (Op::Binary(BinaryOp::And, Scalar::I16), &[pair, Imm(0xff)]) => Some((pair, 0)),
            (Op::Binary(BinaryOp::LShr, Scalar::I16), &[pair, Imm(8)]) => Some((pair, 1)),
            _ => None,
        }
    }

    /// Two halves of class `half` as one register.
    pub fn join(&mut self, half: RegClass, low: Operand, high: Operand) -> Operand {
        let (bits, whole) = if half == RegClass::B16 { (16, RegClass::B32) } else { (32, RegClass::B64) };
        if let (Imm(low), Imm(high)) = (low, high) {
            return Imm(low | high << bits);
        }
        if let (Some((word, 0)), Some((same, 1))) = (self.half_of(low), self.half_of(high))
            && word == same
        {
            return word;
        }
        match (self.definition(low), self.definition(high)) {
            (Some((op @ Op::Cast(CastOp::Float, Scalar::F32, to), &[a])), Some((same, &[b]))) if op == same => {
                self.pure(Op::NarrowPair(to), &[a, b], whole)
            }
            _ => self.pure(Op::Pack, &[low, high], whole),
        }
    }

    fn halves(&mut self, half: RegClass, word: Operand) -> [Operand; 2] {
        let bits = if half == RegClass::B16 { 16 } else { 32 };
        match (word, self.definition(word)) {
            (Imm(word), _) => [Imm(word & ((1 << bits) - 1)), Imm(word >> bits)],
            (_, Some((Op::Pack, &[low, high]))) => [low, high],
            _ => {
                let low = self.pure_outputs(Op::Unpack, &[word], half, 2);
                [low, Reg(low.0 + 1)].map(Operand::Reg)
            }
        }
    }

    fn join_bytes(&mut self, low: Operand, high: Operand) -> Operand {
        if let (Some((pair, 0)), Some((same, 1))) = (self.byte_of(low), self.byte_of(high))
            && pair == same
        {
            return pair;
        }
        match (self.definition(low), self.definition(high)) {
            (Some((op @ Op::NarrowPair(_), &[a, Imm(0)])), Some((same, &[b, Imm(0)]))) if op == same => {
                self.pure(op, &[a, b], RegClass::B16)
            }
            _ => {
                let high = self.bits16(BinaryOp::Shl, high, imm(8));
                self.bits16(BinaryOp::Or, low, high)
            }
        }
    }

    /// An FP8 as an F16. The hardware converts pairs, so neighbours share one instruction.
    pub(super) fn widen_fp8(&mut self, ty: Scalar, byte: Operand) -> Operand {
        if !self.has(Op::WidenPair(ty)) {
            return self.widen_fp8_by_bits(ty, byte);
        }
        let (pair, position) = self.byte_of(byte).unwrap_or((byte, 0));
        let wide = self.pure(Op::WidenPair(ty), &[pair], RegClass::B32);
        self.halves(RegClass::B16, wide)[position]
    }

    /// The words of [`word_bytes`] that hold `elements`. A boolean takes a byte.
    pub fn pack(&mut self, ty: Scalar, elements: &[Operand]) -> Words {
        let mut words = Words::from_slice(elements);
        if ty == Scalar::I1 {
            words.iter_mut().for_each(|bit| *bit = self.select(RegClass::B16, *bit, Imm(1), Imm(0)));
        }
        if ty.bytes() == 1 && words.len() > 1 {
            words = words.chunks(2).map(|pair| self.join_bytes(pair[0], pair[1])).collect();
        }
        if ty.bytes() <= 2 && words.len() > 1 {
            words = words.chunks(2).map(|pair| self.join(RegClass::B16, pair[0], pair[1])).collect();
        }
        words
    }

    /// The elements in `words` of `bytes` bytes each.
    pub fn unpack(&mut self, ty: Scalar, bytes: u32, words: &[Operand]) -> Words {
        let mut elements = Words::from_slice(words);
        if ty.bytes() <= 2 && bytes == 4 {
            elements = elements.iter().flat_map(|&word| self.halves(RegClass::B16, word)).collect();
        }
        if ty.bytes() == 1 && bytes > 1 {
            let mut split =
                |pair| [(BinaryOp::And, 0xff), (BinaryOp::LShr, 8)].map(|(op, by)| self.bits16(op, pair, imm(by)));
            elements = elements.iter().flat_map(|&pair| split(pair)).collect();
        }
        if ty == Scalar::I1 {
            elements.iter_mut().for_each(|byte| *byte = self.test(CompareOp::Ne, Scalar::I16, *byte, Imm(0)));
        }
        elements
    }

    /// `address` as a register and an instruction's offset.
    pub fn displaced(&self, space: Space, address: Operand) -> (Operand, i32) {
        let ty = if space == Space::Global { Scalar::I64 } else { Scalar::I32 };
        let (base, constant) = self.split(address);
        match i32::try_from(ty.signed(constant)) {
            Ok(offset) if base != Imm(0) => (base, offset),
            _ => (address, 0),
        }
    }

    /// Loads as many elements as `other` has, which they are where `guard` is false.
    pub fn load(&mut self, how: Access, guard: Operand, ty: Scalar, address: Operand, other: &[Operand]) -> Words {
        let bytes = word_bytes(ty, other.len());
        let (class, count) = (word_class(bytes), other.len() * ty.bytes() as usize / bytes as usize);
        let words: SmallVec<[Reg; 4]> = match guard {
            TRUE => (0..count).map(|_| self.variable(class)).collect(),
            _ => self.pack(ty, other).into_iter().map(|word| self.copy(class, word)).collect(),
        };
        let (base, offset) = self.displaced(how.space, address);
        self.emit(guard, Op::Load(Access { word_bytes: bytes, offset, ..how }), &words, &[base]);
        self.unpack(ty, bytes, &words.into_iter().map(Operand::Reg).collect::<Words>())
    }

    pub fn store(&mut self, how: Access, guard: Operand, ty: Scalar, address: Operand, elements: &[Operand]) {
        let (base, offset) = self.displaced(how.space, address);
        let mut inputs = self.pack(ty, elements);
        inputs.insert(0, base);
        self.emit(guard, Op::Store(Access { word_bytes: word_bytes(ty, elements.len()), offset, ..how }), &[], &inputs);
    }

    pub fn shuffle(&mut self, mode: ShuffleMode, ty: Scalar, value: Operand, lane: Operand) -> Operand {
        match RegClass::of(ty) {
            _ if matches!(value, Imm(_)) => value,
            RegClass::B32 => self.pure(Op::Shuffle(mode), &[value, lane], RegClass::B32),
            RegClass::B64 => {
                let [low, high] =
                    self.halves(RegClass::B32, value).map(|half| self.shuffle(mode, Scalar::I32, half, lane));
                self.join(RegClass::B32, low, high)
            }
            class => {
                let int = if class == RegClass::Pred { Scalar::I1 } else { Scalar::I16 };
                let word = self.extend(false, int, value);
                let word = self.shuffle(mode, Scalar::I32, word, lane);
                self.truncate(int, word)
            }
        }
    }
}

/// An ordinary access; [`Code::load`] and [`Code::store`] fill in its size and offset.
pub const fn plain(space: Space) -> Access {
    Access { space, word_bytes: 0, offset: 0, volatile: false, cache: None, eviction: None }
}
