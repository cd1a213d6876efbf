//! Finds out whether a whole tile of pointers is a window into an array: evenly spaced rows of consecutive elements,
//! none of them masked off. A nest over windows needs no test at each row or vector.
//!
//! That an integer is linear in the tile's coordinates is derived here, at compile time. The program measures its slopes,
//! and tests at the tile's corners what the derivation takes for granted.

use smalti_ir::{BinaryOp, CastOp, CompareOp, InstData, Op, Scalar, Value};

use super::Emitter;
use super::run::Element;
use crate::index::{Coord, Index};

/// A load or a store, at a vector of the current nest.
#[derive(Clone, PartialEq)]
pub struct Access {
    pub pointer: Value,
    pub mask: Value,
    pub elem: Scalar,
    pub index: Index,
}

/// The C names that describe a window.
#[derive(Clone)]
pub struct Window {
    pub access: Access,
    /// Whether the access is one. If not, the rest mean nothing.
    pub holds: String,
    pub origin: String,
    /// The bytes from row to row, for each outer axis of the nest along which the access moves.
    pub strides: Vec<(usize, String)>,
}

impl Window {
    /// The address of the nest's current row.
    pub fn row(&self) -> String {
        self.strides.iter().fold(self.origin.clone(), |sum, (axis, stride)| format!("{sum} + i{axis} * {stride}"))
    }
}

/// What must be true of every element.
#[derive(Clone, PartialEq)]
enum Premise {
    /// The uniform boolean is true.
    Holds(Element),
    /// The linear integer does not wrap.
    NoWrap(Element),
    NotNegative(Element),
    /// The second exceeds the first by at least so much.
    Exceeds(Element, Element, u8),
}

/// An integer as C expressions in a type that is twice as wide: its first element, and its slope along some axes.
struct Linear {
    first: String,
    slopes: Vec<(usize, String)>,
}

impl Linear {
    fn minus(mut self, other: Self) -> Self {
        for (axis, slope) in other.slopes {
            match self.slopes.iter_mut().find(|(own, _)| *own == axis) {
                Some((_, own)) => *own = format!("{own} - {slope}"),
                None => self.slopes.push((axis, format!("-{slope}"))),
            }
        }
        Self { first: format!("{} - {}", self.first, other.first), ..self }
    }

    /// Its least value over the tile if `part` is `FALL`, and its greatest if that is `RISE`.
    fn extreme(&self, part: &str, shape: &[u32]) -> String {
        let term = |(axis, slope): &(usize, String)| format!(" + {part}({slope}) * {}", shape[*axis] - 1);
        self.first.clone() + &self.slopes.iter().map(term).collect::<String>()
    }
}

impl Emitter<'_> {
    pub(super) fn access(&self, load: &InstData, index: &Index) -> Access {
        let elem = self.func.ty(load.results[0]).elem;
        Access { pointer: load.args[0], mask: load.args[1], elem, index: index.clone() }
    }

    /// The access that gives `value`, if that is a load in this nest which is at most rearranged.
    pub(super) fn plain_load(&self, value: Value, index: &Index) -> Option<Access> {
        let (data, index) = (self.fused_producer(value)?, self.simplify(value, index));
        match data.op {
            Op::Load(_) => Some(self.access(data, &index)),
            ref op if op.is_rearrangement() => self.plain_load(data.args[0], &index.of_operands(self.func, data)),
            _ => None,
        }
    }

    pub(super) fn open_window(&self, access: &Access) -> Option<&Window> {
        self.nest.windows.iter().find(|window| window.access == *access)
    }

    /// The address of the current vector, if the access is known to be a window here.
    pub(super) fn address_in_window(&self, access: &Access) -> Option<String> {
        let row = self.open_window(access)?.row();
        Some(format!("{row} + i{} * {}", self.nest.axis, access.elem.bytes()))
    }

    /// Writes the tests for an access, ahead of the current nest, unless it cannot be a window.
    pub(super) fn window(&mut self, access: &Access) -> Option<Window> {
        let Access { pointer, mask, elem, ref index } = *access;
        if self.nest.is_ragged() || !self.is_surely_contiguous(pointer, index, elem) {
            return None;
        }
        let mut premises = Vec::new();
        self.require_linear(pointer, index, &mut premises)?;
        self.require_true(mask, index, &mut premises)?;

        let (first, mut strides) = self.measure(&(pointer, index.clone()));
        let along = strides.iter().position(|(axis, _)| *axis == self.nest.axis)?;
        let mut tests = vec![format!("{} == {}", strides.remove(along).1, elem.bytes())];
        for (position, premise) in premises.iter().enumerate() {
            if !premises[..position].contains(premise) {
                tests.push(self.test_corners(premise));
            }
        }
        let holds = self.code.define("int", &tests.join(" && "));
        Some(Window { access: access.clone(), holds, origin: format!("(char *){first}"), strides })
    }

    /// The first element of a linear integer or pointer, and its signed slopes.
    fn measure(&mut self, (value, index): &Element) -> (String, Vec<(usize, String)>) {
        let (index, signed) = (self.simplify(*value, index), self.held(*value, 1).signed());
        let first = self.element(*value, &index.next_to_origin(None));
        let slope = |axis| {
            let next = self.element(*value, &index.next_to_origin(Some(axis)));
            (axis, self.code.define(signed, &format!("{next} - {first}")))
        };
        let axes = (0..index.0.len()).filter_map(|position| index.0[position].nest_axis());
        let slopes = axes.map(slope).collect();
        (first, slopes)
    }

    fn linear(&mut self, element: &Element) -> Linear {
        let signed = self.held(element.0, 1).signed();
        let wide = if signed.bits == 32 { "i64" } else { "__int128" };
        let (first, slopes) = self.measure(element);
        let slopes = slopes.into_iter().map(|(axis, slope)| (axis, format!("({wide}){slope}"))).collect();
        Linear { first: format!("({wide})({signed}){first}"), slopes }
    }

    fn test_corners(&mut self, premise: &Premise) -> String {
        let shape = self.nest.shape.clone();
        match premise {
            Premise::Holds((value, index)) => self.element(*value, index),
            Premise::NoWrap(element) => {
                let (linear, largest) = (self.linear(element), i64::MAX >> (64 - self.held(element.0, 1).bits));
                let [least, most] = ["FALL", "RISE"].map(|part| linear.extreme(part, &shape));
                format!("{least} >= ~{largest}ll && {most} <= {largest}ll")
            }
            Premise::NotNegative(element) => format!("{} >= 0", self.linear(element).extreme("FALL", &shape)),
            Premise::Exceeds(low, high, margin) => {
                format!("{} >= {margin}", self.linear(high).minus(self.linear(low)).extreme("FALL", &shape))
            }
        }
    }

    fn is_uniform(&self, value: Value, index: &Index) -> bool {
        self.simplify(value, index).0.iter().all(|&coord| coord == Coord::Zero)
    }

    /// Adds premises under which a boolean tile is true everywhere.
    fn require_true(&self, mask: Value, index: &Index, premises: &mut Vec<Premise>) -> Option<()> {
        if self.is_uniform(mask, index) {
            premises.push(Premise::Holds((mask, self.simplify(mask, index))));
            return Some(());
        }
        let data = self.fused_producer(mask)?;
        let index = self.simplify(mask, index).of_operands(self.func, data);
        match data.op {
            Op::Broadcast | Op::Reshape | Op::Permute(_) | Op::Binary(BinaryOp::And) => {
                data.args.iter().try_for_each(|&arg| self.require_true(arg, &index, premises))
            }
            Op::Compare(op @ (CompareOp::SLt | CompareOp::SLe | CompareOp::ULt | CompareOp::ULe)) => {
                let margin = matches!(op, CompareOp::SLt | CompareOp::ULt).into();
                self.require_order([data.args[0], data.args[1]], margin, &index, premises)?;
                if matches!(op, CompareOp::ULt | CompareOp::ULe) {
                    premises.push(Premise::NotNegative((data.args[0], index)));
                }
                Some(())
            }
            _ => None,
        }
    }

    fn require_order(&self, pair: [Value; 2], margin: u8, index: &Index, premises: &mut Vec<Premise>) -> Option<()> {
        pair.iter().try_for_each(|&value| self.require_exact(value, index, premises))?;
        let [low, high] = pair.map(|value| (value, index.clone()));
        premises.push(Premise::Exceeds(low, high, margin));
        Some(())
    }

    /// Adds premises under which a signed integer is linear as a number.
    fn require_exact(&self, value: Value, index: &Index, premises: &mut Vec<Premise>) -> Option<()> {
        self.require_linear(value, index, premises)?;
        if !self.is_uniform(value, index) {
            premises.push(Premise::NoWrap((value, index.clone())));
        }
        Some(())
    }

    /// Adds premises under which an integer or a pointer is linear modulo its width.
    fn require_linear(&self, value: Value, index: &Index, premises: &mut Vec<Premise>) -> Option<()> {
        if !matches!(self.func.ty(value).elem, Scalar::I32 | Scalar::I64 | Scalar::Ptr) {
            return None;
        }
        if self.is_uniform(value, index) {
            return Some(());
        }
        let data = self.fused_producer(value)?;
        let (args, index) = (&data.args, self.simplify(value, index).of_operands(self.func, data));
        let is_uniform = |position: usize| self.is_uniform(args[position], &index);
        let linear = |position: usize, premises: &mut _| self.require_linear(args[position], &index, premises);
        let widened = |position: usize, premises: &mut _| match self.func.ty(args[position]).elem {
            _ if is_uniform(position) => Some(()),
            Scalar::I32 => self.require_exact(args[position], &index, premises),
            _ => linear(position, premises),
        };
        match data.op {
            Op::Iota => Some(()),
            Op::Broadcast | Op::Reshape | Op::Permute(_) | Op::MultipleOf(_) | Op::Contiguous(_) => linear(0, premises),
            Op::Cast(CastOp::Truncate | CastOp::Bitcast) => linear(0, premises),
            Op::Cast(CastOp::SignExtend) => widened(0, premises),
            Op::Offset { .. } => linear(0, premises).and(widened(1, premises)),
            Op::Binary(BinaryOp::Add | BinaryOp::Sub) => linear(0, premises).and(linear(1, premises)),
            Op::Binary(BinaryOp::Mul | BinaryOp::Shl) if is_uniform(1) => linear(0, premises),
            Op::Binary(BinaryOp::Mul) if is_uniform(0) => linear(1, premises),
            // The rest are their first operand, away from the edge at which they wrap or clamp.
            Op::Binary(BinaryOp::SRem | BinaryOp::URem) => {
                self.require_order([args[0], args[1]], 1, &index, premises)?;
                premises.push(Premise::NotNegative((args[0], index.clone())));
                Some(())
            }
            Op::Binary(BinaryOp::SMin) => self.require_order([args[0], args[1]], 0, &index, premises),
            Op::Binary(BinaryOp::SMax) => self.require_order([args[1], args[0]], 0, &index, premises),
            Op::Select => self.require_true(args[0], &index, premises).and(linear(1, premises)),
            _ => None,
        }
    }
}
