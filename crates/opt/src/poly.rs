//! Polynomials over the indices of a tile and over run-time values.

use std::collections::BTreeMap;
use std::ops::{Add, Mul, Neg, Sub};

use smallvec::SmallVec;
use smalti_ir::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    /// The index along an axis of the tile.
    Axis(u8),
    /// A scalar, or the first element of a tile. Integers are sign-extended, and a boolean is 0 or 1.
    First(Value),
}

/// A product of atoms, sorted.
pub type Monomial = SmallVec<[Atom; 3]>;

/// A sum of monomials with coefficients that wrap at 64 bits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Poly(BTreeMap<Monomial, i64>);

impl Poly {
    pub fn constant(value: i64) -> Self {
        [(Monomial::new(), value)].into_iter().collect()
    }

    pub fn atom(atom: Atom) -> Self {
        [(Monomial::from_slice(&[atom]), 1)].into_iter().collect()
    }

    pub fn terms(&self) -> impl ExactSizeIterator<Item = (&Monomial, i64)> {
        self.0.iter().map(|(monomial, &coefficient)| (monomial, coefficient))
    }

    pub fn as_constant(&self) -> Option<i64> {
        self.terms().try_fold(0, |_, (monomial, coefficient)| monomial.is_empty().then_some(coefficient))
    }

    /// Whether it has one value over the whole tile.
    pub fn is_uniform(&self) -> bool {
        !self.0.keys().any(has_axis)
    }

    /// The terms that `keep` accepts.
    pub fn filter(&self, mut keep: impl FnMut(&Monomial) -> bool) -> Self {
        self.terms().filter(|(monomial, _)| keep(monomial)).map(|(monomial, c)| (monomial.clone(), c)).collect()
    }

    /// The value where every index is zero.
    pub fn at_origin(&self) -> Self {
        self.filter(|monomial| !has_axis(monomial))
    }

    /// What one step along `axis` adds. No monomial may hold two indices.
    pub fn slope(&self, axis: usize) -> Self {
        let index = Atom::Axis(axis as u8);
        let along = self.terms().filter(|(monomial, _)| monomial.first() == Some(&index));
        along.map(|(monomial, coefficient)| (monomial[1..].into(), coefficient)).collect()
    }

    /// Puts `indices[axis]` in the place of each axis's index.
    pub fn substitute(&self, indices: &[Poly]) -> Self {
        (0..indices.len()).fold(self.at_origin(), |sum, axis| sum + self.slope(axis) * indices[axis].clone())
    }

    /// The least value over a tile of this shape, if the slopes are constants.
    pub fn least(&self, shape: &[u32]) -> Option<Self> {
        shape.iter().enumerate().try_fold(self.at_origin(), |least, (axis, &size)| {
            Some(least + self.slope(axis).as_constant()?.min(0).wrapping_mul(i64::from(size) - 1))
        })
    }
}

fn has_axis(monomial: &Monomial) -> bool {
    matches!(monomial.first(), Some(Atom::Axis(_)))
}

impl FromIterator<(Monomial, i64)> for Poly {
    fn from_iter<I: IntoIterator<Item = (Monomial, i64)>>(terms: I) -> Self {
        let mut sum = BTreeMap::<Monomial, i64>::new();
        for (monomial, coefficient) in terms {
            let entry = sum.entry(monomial).or_default();
            *entry = entry.wrapping_add(coefficient);
        }
        sum.retain(|_, coefficient| *coefficient != 0);
        Self(sum)
    }
}

impl Add for Poly {
    type Output = Poly;
    fn add(self, other: Poly) -> Poly {
        self.0.into_iter().chain(other.0).collect()
    }
}

impl Add<i64> for Poly {
    type Output = Poly;
    fn add(self, other: i64) -> Poly {
        self + Poly::constant(other)
    }
}

impl Neg for Poly {
    type Output = Poly;
    fn neg(self) -> Poly {
        self * -1
    }
}

impl Sub for Poly {
    type Output = Poly;
    fn sub(self, other: Poly) -> Poly {
        self + -other
    }
}

impl Mul for Poly {
    type Output = Poly;
    fn mul(self, other: Poly) -> Poly {
        let pairs = self.terms().flat_map(|left| other.terms().map(move |right| (left, right)));
        pairs
            .map(|((left, a), (right, b))| {
                let mut monomial: Monomial = left.iter().chain(right).copied().collect();
                monomial.sort_unstable();
                (monomial, a.wrapping_mul(b))
            })
            .collect()
    }
}

impl Mul<i64> for Poly {
    type Output = Poly;
    fn mul(self, other: i64) -> Poly {
        self * Poly::constant(other)
    }
}
