//! An element of a tensor, as a function of its coordinates.
//!
//! Coordinates enter only through affine leaves. So slicing, transposing, broadcasting and most reshaping change the
//! leaves, and cost nothing.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Slot;
use crate::DType;
use crate::array::scalar_of;

/// `offset + sum(coordinate * stride)`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Affine {
    pub offset: i64,
    pub strides: Vec<i64>,
}

/// An expression of the tile language, in which `{0}`, `{1}`... stand for the operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Formula(pub &'static str);

/// The formulas that passes recognise, or that several operators use.
impl Formula {
    pub const ADD: Self = Self("{0} + {1}");
    pub const SUB: Self = Self("{0} - {1}");
    pub const MUL: Self = Self("{0} * {1}");
    /// Of a base and its exponent.
    pub const SQUARE: Self = Self("{0} * {0}");
    pub const CUBE: Self = Self("{0} * {0} * {0}");
    pub const DIV: Self = Self("divide({0}, {1})");
    pub const AND: Self = Self("{0} & {1}");
    pub const LESS: Self = Self("{0} < {1}");
    pub const AT_LEAST: Self = Self("{0} >= {1}");
    pub const EQUAL: Self = Self("{0} == {1}");
    pub const WHERE: Self = Self("tl.where({0}, {1}, {2})");
    /// Every result is converted to its node's type.
    pub const CAST: Self = Self("{0}");
    /// A number with the digits of float16. Outside the normal range of that type it stays as it is.
    pub const FP16_DIGITS: Self = Self("float16_digits({0})");
    pub const IS_NAN: Self = Self("{0} != {0}");
    pub const EXP: Self = Self("tl.exp({0})");
    pub const LOG: Self = Self("tl.log({0})");
    pub const ERF: Self = Self("tl.erf({0})");
    pub const SQRT: Self = Self("square_root({0})");
    pub const ABS: Self = Self("tl.abs({0})");
    pub const TANH: Self = Self("libdevice.tanh({0})");
    pub const SIGMOID: Self = Self("tl.sigmoid({0})");
    pub const RELU: Self = Self("activate({0}, 'relu')");
    pub const GELU: Self = Self("activate({0}, 'gelu')");
    pub const GELU_TANH: Self = Self("activate({0}, 'gelu_tanh')");
    pub const HARD_SWISH: Self = Self("activate({0}, 'hardswish')");
    /// Of a number, a slope and an offset.
    pub const HARD_SIGMOID: Self = Self("tl.clamp({0} * {1} + {2}, 0, 1, tl.PropagateNan.ALL)");
    pub const MAXIMUM: Self = Self("tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)");
    pub const MINIMUM: Self = Self("tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)");
    pub const DEQUANTIZE: Self = Self("({0}.to(tl.int32) - {1}.to(tl.int32)) * {2}");

    /// A product as the nearest int8 or FP8 number.
    pub fn round(dtype: DType) -> Self {
        Self(if dtype == DType::INT8 { "rounded({0} * {1}, tl.int8)" } else { "rounded({0} * {1}, tl.float8e4nv)" })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    Product,
    Max,
    Min,
}

#[derive(Clone, Debug)]
pub struct Load {
    pub slot: Slot,
    pub at: Affine,
    /// Where this is false the address may be anything, and is not read.
    pub guard: Option<Expr>,
    /// What loaded indices add to the address, and whether they are within range.
    pub lookup: Option<[Expr; 2]>,
    pub is_constant: bool,
    /// Whether the slot holds 16-bit floats.
    pub is_narrow: bool,
}

#[derive(Clone, Debug)]
pub enum Kind {
    /// Its bits.
    Number(u64),
    /// An INT32 or an INT64. Its offset and its strides are arguments of the kernel, which thus serves every shape.
    Index(Affine),
    Load(Load),
    Apply(Formula, Vec<Expr>),
    /// Over the reduced axes, which are the same for all reductions of one expression.
    Reduce(Reduction, Expr),
}

#[derive(Debug)]
pub struct Node {
    pub kind: Kind,
    pub ty: DType,
    /// The nodes and the loads of the expression, if nothing were shared.
    pub size: usize,
    pub loads: usize,
    pub is_constant: bool,
    pub reads_narrow: bool,
}

#[derive(Clone, Debug)]
pub struct Expr(Arc<Node>);

impl std::ops::Deref for Expr {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.0
    }
}

/// The type in which a tensor's elements are computed.
pub fn working_type(dtype: DType) -> DType {
    if matches!(dtype, DType::FP16 | DType::BF16) { DType::FP32 } else { dtype }
}

impl Kind {
    pub fn operands(&self) -> Vec<&Expr> {
        match self {
            Self::Number(_) | Self::Index(_) => Vec::new(),
            Self::Load(load) => load.guard.iter().chain(load.lookup.iter().flatten()).collect(),
            Self::Apply(_, operands) => operands.iter().collect(),
            Self::Reduce(_, operand) => vec![operand],
        }
    }
}

impl Expr {
    pub fn new(kind: Kind, ty: DType) -> Self {
        let (operands, load) = (kind.operands(), if let Kind::Load(load) = &kind { Some(load) } else { None });
        let size = operands.iter().fold(1, |all: usize, operand| all.saturating_add(operand.size));
        let loads = operands.iter().fold(load.iter().len(), |all, operand| all.saturating_add(operand.loads));
        let is_constant =
            operands.iter().all(|operand| operand.is_constant) && load.is_none_or(|load| load.is_constant);
        let reads_narrow =
            operands.iter().any(|operand| operand.reads_narrow) || load.is_some_and(|load| load.is_narrow);
        Self(Arc::new(Node { kind, ty, size, loads, is_constant, reads_narrow }))
    }

    pub fn number(value: f64, ty: DType) -> Self {
        Self::new(Kind::Number(scalar_of(ty).from_f64(value)), ty)
    }

    pub fn apply(formula: Formula, ty: DType, operands: &[&Self]) -> Self {
        Self::new(Kind::Apply(formula, operands.iter().map(|&operand| operand.clone()).collect()), ty)
    }

    /// Tells nodes apart for as long as they live.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }

    pub fn as_float(&self) -> Option<f64> {
        if let (Kind::Number(bits), true) = (&self.kind, self.ty.is_float()) {
            Some(scalar_of(self.ty).to_f64(*bits))
        } else {
            None
        }
    }

    /// The load, if that is all that this is and it reads a strided view.
    pub fn as_plain_load(&self) -> Option<&Load> {
        if let Kind::Load(load @ Load { guard: None, lookup: None, .. }) = &self.kind { Some(load) } else { None }
    }

    pub fn as_apply<const N: usize>(&self, wanted: Formula) -> Option<&[Self; N]> {
        match &self.kind {
            Kind::Apply(formula, operands) if *formula == wanted => operands.as_slice().try_into().ok(),
            _ => None,
        }
    }

    fn unrounded(&self) -> &Self {
        self.as_apply(Formula::FP16_DIGITS).map_or(self, |[exact]| exact)
    }

    /// `x`, `x - max(x)` and the exponential of that, if this is the sum of those exponentials.
    pub fn as_softmax_total(&self) -> Option<[&Self; 3]> {
        let Kind::Reduce(Reduction::Sum, powers) = &self.unrounded().kind else { return None };
        let [shifted] = powers.unrounded().as_apply(Formula::EXP)?;
        let [x, peak] = shifted.as_apply(Formula::SUB)?;
        matches!(&peak.kind, Kind::Reduce(Reduction::Max, of) if of.id() == x.id()).then_some([
            x.unrounded(),
            shifted,
            powers,
        ])
    }

    /// Each node once, after its operands.
    pub fn nodes(&self) -> Vec<&Self> {
        fn visit<'a>(expr: &'a Expr, seen: &mut FxHashSet<usize>, nodes: &mut Vec<&'a Expr>) {
            if seen.insert(expr.id()) {
                expr.kind.operands().into_iter().for_each(|operand| visit(operand, seen, nodes));
                nodes.push(expr);
            }
        }
        let mut nodes = Vec::new();
        visit(self, &mut FxHashSet::default(), &mut nodes);
        nodes
    }

    pub fn reduces(&self) -> bool {
        self.nodes().iter().any(|node| matches!(node.kind, Kind::Reduce(..)))
    }

    /// The same for any two expressions that compute the same in the same way.
    pub fn spelling(&self) -> String {
        let (mut text, mut numbers) = (String::new(), FxHashMap::default());
        for node in self.nodes() {
            let operands = Vec::from_iter(node.kind.operands().iter().map(|operand| numbers[&operand.id()]));
            let own = match &node.kind {
                Kind::Number(_) | Kind::Index(_) => format!("{:?}", node.kind),
                Kind::Load(load) => format!("{:?} {:?} {}", load.slot, load.at, load.guard.is_some()),
                Kind::Apply(formula, _) => format!("{formula:?}"),
                Kind::Reduce(reduction, _) => format!("{reduction:?}"),
            };
            text += &format!("{} {own} {operands:?}\n", node.ty);
            numbers.insert(node.id(), numbers.len());
        }
        text
    }

    pub fn loads(&self) -> impl Iterator<Item = &Load> {
        self.nodes().into_iter().filter_map(|node| if let Kind::Load(load) = &node.kind { Some(load) } else { None })
    }

    pub fn affines(&self) -> impl Iterator<Item = &Affine> {
        self.nodes().into_iter().filter_map(|node| match &node.kind {
            Kind::Index(at) | Kind::Load(Load { at, .. }) => Some(at),
            _ => None,
        })
    }

    /// A copy in which `change` has seen each node, after its operands. What was shared stays so.
    fn rebuilt(&self, mut change: impl FnMut(&mut Kind) -> Option<()>) -> Option<Self> {
        let mut copies: FxHashMap<usize, Self> = FxHashMap::default();
        for node in self.nodes() {
            let (mut kind, copy) = (node.kind.clone(), |operand: &mut Self| *operand = copies[&operand.id()].clone());
            match &mut kind {
                Kind::Number(_) | Kind::Index(_) => {}
                Kind::Load(load) => load.guard.iter_mut().chain(load.lookup.iter_mut().flatten()).for_each(copy),
                Kind::Apply(_, operands) => operands.iter_mut().for_each(copy),
                Kind::Reduce(_, operand) => copy(operand),
            }
            change(&mut kind)?;
            copies.insert(node.id(), Self::new(kind, node.ty));
        }
        copies.remove(&self.id())
    }

    /// `None` if `change` gives that for any leaf.
    pub fn with_affines(&self, change: impl Fn(&Affine) -> Option<Affine>) -> Option<Self> {
        self.rebuilt(|kind| {
            if let Kind::Index(at) | Kind::Load(Load { at, .. }) = kind {
                *at = change(at)?;
            }
            Some(())
        })
    }

    /// The same where `condition` holds. Elsewhere it reads no memory.
    pub fn guarded(&self, condition: &Self) -> Self {
        let guard = |kind: &mut Kind| {
            if let Kind::Load(Load { guard, .. }) = kind {
                let both = guard.as_ref().map(|guard| Self::apply(Formula::AND, DType::INT1, &[guard, condition]));
                *guard = both.or(Some(condition.clone()));
            }
            Some(())
        };
        self.rebuilt(guard).expect("no node is refused")
    }
}
