//! Access recognition: a pointer tile and its mask as an origin, strides and bounds.
//!
//! Index arithmetic in I32 and I64 is taken not to overflow within a tile.

use cranelift_entity::SecondaryMap;
use smalti_ir::launch::HostExpr;
use smalti_ir::{BinaryOp, CastOp, CompareOp, Func, InstData, Op, Scalar, Value};

use crate::poly::{Atom, Poly};

/// Past this many terms or conditions a value counts as opaque, which keeps the analysis linear in time.
const MOST_TERMS: usize = 32;

/// A tile's addresses as `origin + sum(index * stride)`, and its mask as a box. Every polynomial here is uniform.
#[derive(Clone, Debug)]
pub struct View {
    pub origin: Poly,
    pub axes: Vec<ViewAxis>,
    /// The whole mask is false if one of these is negative.
    pub gates: Vec<Poly>,
    /// The view describes the access only while none of these is negative: `offs % M` must not wrap, for one.
    pub tests: Vec<Poly>,
}

#[derive(Clone, Debug)]
pub struct ViewAxis {
    /// Further tests, each of which is needless if only the indices below its second member matter.
    pub wraps: Vec<(Poly, Poly)>,
    /// In bytes.
    pub stride: Poly,
    /// The mask holds where the index is at least each of these...
    pub from: Vec<Poly>,
    /// ...and below each of these.
    pub below: Vec<Poly>,
}

/// Why an access is no view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoView {
    Address,
    Mask,
}

/// An integer or pointer tile as a polynomial that is linear in the indices, while no test is negative.
#[derive(Clone, Debug)]
pub struct Linear {
    pub poly: Poly,
    tests: Vec<Test>,
}

#[derive(Clone, Debug, PartialEq)]
struct Test {
    /// Uniform, and passes unless it is negative.
    least: Poly,
    /// The elements for which this is not negative need no test.
    excuse: Option<Poly>,
}

impl Test {
    fn everywhere(bound: &Poly, shape: &[u32]) -> Option<Self> {
        Some(Self { least: bound.least(shape)?, excuse: Some(bound.clone()) })
    }
}

fn substitute(tests: Vec<Test>, indices: Option<&[Poly]>) -> Vec<Test> {
    let moved = |excuse: Poly| Some(excuse.substitute(indices?));
    tests.into_iter().map(|test| Test { excuse: test.excuse.and_then(moved), ..test }).collect()
}

/// The axis and the index from which `bound` is negative, if that describes it.
fn upper_bound(bound: &Poly, rank: usize) -> Option<(usize, Poly)> {
    let below = bound.at_origin() + 1;
    let axis = (0..rank).find(|&axis| *bound == below.clone() - Poly::atom(Atom::Axis(axis as u8)) + -1)?;
    Some((axis, below))
}

/// A boolean tile that holds where none of `bounds` is negative, while no test is negative.
#[derive(Clone, Debug, Default)]
struct Region {
    bounds: Vec<Poly>,
    tests: Vec<Test>,
}

/// The linear form of every value that has one.
pub struct Views<'a> {
    func: &'a Func,
    linear: SecondaryMap<Value, Option<Linear>>,
    regions: SecondaryMap<Value, Option<Region>>,
}

impl<'a> Views<'a> {
    pub fn of(func: &'a Func) -> Self {
        let mut views = Self { func, linear: SecondaryMap::new(), regions: SecondaryMap::new() };
        for inst in func.insts_within(func.body) {
            let inst = &func[inst];
            let &[result] = inst.results.as_slice() else { continue };
            match func.ty(result).elem {
                Scalar::I1 => {
                    let region = views.derive_region(inst);
                    views.regions[result] = region.filter(|r| r.bounds.len() + r.tests.len() <= MOST_TERMS);
                }
                Scalar::I32 | Scalar::I64 | Scalar::Ptr => views.linear[result] = views.derive_linear(inst),
                _ => {}
            }
        }
        views
    }

    pub fn linear(&self, value: Value) -> Option<Linear> {
        let opaque = || Linear { poly: Poly::atom(Atom::First(value)), tests: Vec::new() };
        self.linear[value].clone().or_else(|| (self.func.ty(value).elements() == 1).then(opaque))
    }

    fn region(&self, value: Value) -> Option<Region> {
        self.regions[value].clone().or_else(|| (self.func.ty(value).elements() == 1).then(|| gate(value)))
    }

    pub fn view(&self, pointer: Value, mask: Value) -> Result<View, NoView> {
        let shape = &self.func.ty(pointer).shape;
        let address = self.linear(pointer).ok_or(NoView::Address)?;
        let region = self.region(mask).ok_or(NoView::Mask)?;
        let axis = |axis| ViewAxis {
            stride: address.poly.slope(axis),
            wraps: Vec::new(),
            from: Vec::new(),
            below: Vec::new(),
        };
        let mut view = View {
            origin: address.poly.at_origin(),
            axes: (0..shape.len()).map(axis).collect(),
            gates: Vec::new(),
            tests: Vec::new(),
        };
        for Test { least, excuse } in union(address.tests, region.tests) {
            match excuse.and_then(|excuse| upper_bound(&excuse, shape.len())) {
                Some((axis, below)) if shape[axis] > 1 && may_be_negative(&least) => {
                    view.axes[axis].wraps.push((least, below))
                }
                _ => view.tests.push(least),
            }
        }
        for bound in region.bounds {
            let mut slopes = (0..shape.len()).map(|a| (a, bound.slope(a).as_constant())).filter(|s| s.1 != Some(0));
            match (slopes.next(), slopes.next()) {
                (None, _) => view.gates.push(bound),
                (Some((axis, Some(-1))), None) => view.axes[axis].below.push(bound.at_origin() + 1),
                (Some((axis, Some(1))), None) => view.axes[axis].from.push(-bound.at_origin()),
                // A slanted edge: the tiles that it does not cut are still views.
                _ => view.tests.push(bound.least(shape).ok_or(NoView::Mask)?),
            }
        }
        view.gates.retain(may_be_negative);
        view.tests.retain(may_be_negative);
        for (axis, &size) in view.axes.iter_mut().zip(shape) {
            axis.from.retain(|from| may_be_negative(&-from.clone()));
            axis.below.retain(|below| may_be_negative(&(below.clone() + -i64::from(size))));
        }
        Ok(view)
    }

    /// Indices along `axis` from which a mask is surely false.
    pub fn bounds(&self, mask: Value, axis: usize) -> Vec<Poly> {
        let bounds =
            self.region(mask).into_iter().filter(|region| region.tests.is_empty()).flat_map(|region| region.bounds);
        let uppers = bounds.filter_map(|bound| upper_bound(&bound, self.func.ty(mask).rank()));
        uppers.filter(|upper| upper.0 == axis).map(|upper| upper.1).collect()
    }

    fn derive_linear(&self, inst: &InstData) -> Option<Linear> {
        let ty = self.func.ty(inst.results[0]);
        let exact = |poly| Some(Linear { poly, tests: Vec::new() });
        match &inst.op {
            Op::Const(bits) => return exact(Poly::constant(ty.elem.signed(*bits))),
            Op::Iota if ty.elements() > 1 => return exact(Poly::atom(Atom::Axis(0))),
            Op::Iota => return exact(Poly::default()),
            op if op.is_rearrangement() => {
                let Linear { poly, tests } = self.linear(inst.args[0])?;
                let indices = self.source_indices(inst);
                let poly = if poly.is_uniform() { poly } else { poly.substitute(indices.as_ref()?) };
                return Some(Linear { poly, tests: substitute(tests, indices.as_deref()) });
            }
            op if !op.is_elementwise() => return None,
            _ => {}
        }
        let derived = self.derive_elementwise(inst).filter(|linear| {
            let small = |poly: &Poly| poly.terms().len() <= MOST_TERMS && poly.terms().all(|(m, _)| m.len() <= 8);
            small(&linear.poly) && linear.tests.len() <= MOST_TERMS
        });
        // A uniform value needs no test: it can stand for itself.
        match derived {
            Some(linear) if linear.tests.is_empty() => Some(linear),
            _ if self.is_uniform(inst) => exact(Poly::atom(Atom::First(inst.results[0]))),
            derived => derived,
        }
    }

    fn is_uniform(&self, inst: &InstData) -> bool {
        inst.args.iter().all(|&arg| match self.func.ty(arg).elem {
            Scalar::I1 => self.region(arg).is_some_and(|r| r.tests.is_empty() && r.bounds.iter().all(Poly::is_uniform)),
            _ => self.linear(arg).is_some_and(|linear| linear.tests.is_empty() && linear.poly.is_uniform()),
        })
    }

    fn derive_elementwise(&self, inst: &InstData) -> Option<Linear> {
        let result = inst.results[0];
        let shape = &self.func.ty(result).shape;
        if inst.op == Op::Select {
            // `where(offs < M, offs, 0)` is `offs` in the tiles that lie inside.
            let (region, chosen) = (self.region(inst.args[0])?, self.linear(inst.args[1])?);
            let inside = region.bounds.iter().map(|bound| Test::everywhere(bound, shape)).collect::<Option<_>>()?;
            return Some(Linear { poly: chosen.poly, tests: union(union(chosen.tests, region.tests), inside) });
        }
        if !matches!(self.func.ty(inst.args[0]).elem, Scalar::I32 | Scalar::I64 | Scalar::Ptr) {
            return None;
        }
        let Linear { poly: x, mut tests } = self.linear(inst.args[0])?;
        let y = match inst.args.get(1) {
            Some(&arg) => {
                let linear = self.linear(arg)?;
                tests = union(tests, linear.tests);
                linear.poly
            }
            None => Poly::default(),
        };
        let mut require = |poly: Poly| Test::everywhere(&poly, shape).map(|test| tests.push(test));
        let poly = match inst.op {
            Op::MultipleOf(_) | Op::Contiguous(_) | Op::Cast(CastOp::SignExtend) => x,
            Op::Cast(CastOp::ZeroExtend) => require(x.clone()).map(|()| x)?,
            Op::Cast(CastOp::Truncate) => Poly::atom(Atom::First(result)) + x.clone() - x.at_origin(),
            Op::Offset { stride } => x + y * i64::from(stride),
            Op::Binary(BinaryOp::Add) => x + y,
            Op::Binary(BinaryOp::Sub) => x - y,
            Op::Binary(BinaryOp::Mul) if x.is_uniform() || y.is_uniform() => x * y,
            Op::Binary(BinaryOp::Shl) => x * (1 << y.as_constant().filter(|count| (0..31).contains(count))?),
            Op::Binary(BinaryOp::SRem) if y.is_uniform() => {
                let remainder = Poly::atom(Atom::First(result)) + x.clone() - x.at_origin();
                require(x.clone())?;
                if (0..shape.len()).any(|axis| x.slope(axis).as_constant().is_none_or(|slope| slope < 0)) {
                    require(remainder.clone())?;
                }
                tests
                    .push(Test { least: (y.clone() - remainder.clone() + -1).least(shape)?, excuse: Some(y - x + -1) });
                remainder
            }
            Op::Binary(op @ (BinaryOp::SMin | BinaryOp::SMax)) => {
                let (tile, limit) = if y.is_uniform() { (x, y) } else { (y, x) };
                let room = limit - tile.clone();
                require(if op == BinaryOp::SMin { room } else { -room })?;
                tile
            }
            _ => return None,
        };
        Some(Linear { poly, tests })
    }

    fn derive_region(&self, inst: &InstData) -> Option<Region> {
        let result = inst.results[0];
        let derived = || match inst.op {
            Op::Const(bits) => Some(Region { bounds: vec![Poly::constant(bits as i64 - 1)], tests: Vec::new() }),
            Op::Binary(BinaryOp::And) => {
                let (a, b) = (self.region(inst.args[0])?, self.region(inst.args[1])?);
                Some(Region { bounds: union(a.bounds, b.bounds), tests: union(a.tests, b.tests) })
            }
            Op::Compare(op @ (CompareOp::SLt | CompareOp::SLe))
                if matches!(self.func.ty(inst.args[0]).elem, Scalar::I32 | Scalar::I64) =>
            {
                let (a, b) = (self.linear(inst.args[0])?, self.linear(inst.args[1])?);
                let bound = b.poly - a.poly + -i64::from(op == CompareOp::SLt);
                (!bound.is_uniform()).then(|| Region { bounds: vec![bound], tests: union(a.tests, b.tests) })
            }
            ref op if op.is_rearrangement() => {
                let Region { bounds, tests } = self.region(inst.args[0])?;
                let indices = self.source_indices(inst)?;
                let tests = substitute(tests, Some(&indices));
                Some(Region { bounds: bounds.iter().map(|bound| bound.substitute(&indices)).collect(), tests })
            }
            _ => None,
        };
        derived().or_else(|| (inst.op.is_elementwise() && self.is_uniform(inst)).then(|| gate(result)))
    }

    /// The indices into the operand of a rearrangement, in terms of those of its result.
    fn source_indices(&self, inst: &InstData) -> Option<Vec<Poly>> {
        let (from, to) = (&self.func.ty(inst.args[0]).shape, &self.func.ty(inst.results[0]).shape);
        let index = |axis: usize| if to[axis] > 1 { Poly::atom(Atom::Axis(axis as u8)) } else { Poly::default() };
        let mut indices = vec![Poly::default(); from.len()];
        match &inst.op {
            Op::Permute(order) => {
                order.iter().enumerate().for_each(|(axis, &of)| indices[usize::from(of)] = index(axis))
            }
            Op::Broadcast => {
                (0..from.len()).filter(|&axis| from[axis] > 1).for_each(|axis| indices[axis] = index(axis))
            }
            // A reshape is linear when it only splits axes.
            _ => {
                let mut parts = (0..to.len()).rev();
                for axis in (0..from.len()).rev() {
                    let mut covered = 1;
                    while covered < from[axis] {
                        let part = parts.next()?;
                        indices[axis] = indices[axis].clone() + index(part) * i64::from(covered);
                        covered *= to[part];
                    }
                    if covered != from[axis] {
                        return None;
                    }
                }
            }
        }
        Some(indices)
    }
}

fn gate(value: Value) -> Region {
    Region { bounds: vec![Poly::atom(Atom::First(value)) + -1], tests: Vec::new() }
}

fn may_be_negative(poly: &Poly) -> bool {
    poly.as_constant().is_none_or(|value| value < 0)
}

fn union<T: PartialEq>(mut all: Vec<T>, more: Vec<T>) -> Vec<T> {
    for one in more {
        if !all.contains(&one) {
            all.push(one);
        }
    }
    all
}

/// How the host computes a uniform polynomial, if the arguments and the grid determine it.
pub fn host_poly(func: &Func, poly: &Poly) -> Option<HostExpr> {
    let term = |(monomial, coefficient): (&crate::poly::Monomial, i64)| {
        monomial.iter().try_fold(HostExpr::Const(coefficient), |product, &atom| {
            let Atom::First(value) = atom else { return None };
            Some(HostExpr::binary(BinaryOp::Mul, product, host_value(func, value)?))
        })
    };
    let terms: Vec<_> = poly.terms().map(term).collect::<Option<_>>()?;
    Some(terms.into_iter().reduce(|a, b| HostExpr::binary(BinaryOp::Add, a, b)).unwrap_or(HostExpr::Const(0)))
}

/// How the host computes an integer or a pointer, if the arguments and the grid determine it.
pub fn host_value(func: &Func, value: Value) -> Option<HostExpr> {
    fn within(func: &Func, value: Value, depth: u32) -> Option<HostExpr> {
        let elem = func.ty(value).elem;
        if !matches!(elem, Scalar::I32 | Scalar::I64 | Scalar::Ptr) {
            return None;
        }
        if let Some(index) = func.param_index(value) {
            return Some(HostExpr::Argument(index, elem));
        }
        let inst = func.producer(value)?;
        let operand = |position: usize| within(func, inst.args[position], depth.checked_sub(1)?);
        match inst.op {
            Op::Const(bits) => Some(HostExpr::Const(elem.signed(bits))),
            Op::NumPrograms(axis) => Some(HostExpr::NumPrograms(axis)),
            Op::Cast(CastOp::SignExtend) | Op::MultipleOf(_) | Op::Broadcast | Op::Reshape => operand(0),
            Op::Binary(op) => Some(HostExpr::Binary(op, elem, Box::new([operand(0)?, operand(1)?]))),
            _ => None,
        }
    }
    within(func, value, 8)
}
