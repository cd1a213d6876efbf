//! Operations on whole tiles, held as bit patterns in row-major order.

use crate::Type;

/// Applies `function` to each element. An operand of one element stands for as many as the others have.
pub fn map<const N: usize>(operands: [&[u64]; N], function: impl Fn([u64; N]) -> u64) -> Vec<u64> {
    let length = operands.iter().map(|operand| operand.len()).max().unwrap_or(0);
    (0..length).map(|at| function(std::array::from_fn(|n| operands[n][at.min(operands[n].len() - 1)]))).collect()
}

pub fn broadcast(bits: &[u64], from: &[u32], to: &[u32]) -> Vec<u64> {
    let strides = strides(from);
    let stride = |axis| if from.get(axis) == Some(&to[axis]) { strides[axis] } else { 0 };
    gather(bits, (0..to.len()).map(|axis| (to[axis] as usize, stride(axis))).collect())
}

pub fn permute(bits: &[u64], from: &[u32], order: &[u8]) -> Vec<u64> {
    let strides = strides(from);
    gather(bits, order.iter().map(|&axis| (from[usize::from(axis)] as usize, strides[usize::from(axis)])).collect())
}

fn strides(shape: &[u32]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<u32>() as usize).collect()
}

/// Walks `bits` along axes given by size and stride.
fn gather(bits: &[u64], mut axes: Vec<(usize, usize)>) -> Vec<u64> {
    fn walk(bits: &[u64], axes: &[(usize, usize)], into: &mut Vec<u64>) {
        match *axes {
            [] => into.push(bits[0]),
            [(size, stride)] => into.extend((0..size).map(|at| bits[at * stride])),
            [(size, stride), ..] => (0..size).for_each(|at| walk(&bits[at * stride..], &axes[1..], into)),
        }
    }
    axes.retain(|&(size, _)| size != 1);
    let mut gathered = Vec::with_capacity(axes.iter().map(|(size, _)| size).product());
    walk(bits, &axes, &mut gathered);
    gathered
}

/// A shape seen as the axes before one axis, that axis, and the axes after it.
#[derive(Clone, Copy)]
pub struct AxisView {
    outer: usize,
    pub size: usize,
    inner: usize,
}

impl AxisView {
    pub fn new(shape: &[u32], axis: u8) -> Self {
        let (before, rest) = shape.split_at(axis.into());
        let product = |sizes: &[u32]| sizes.iter().product::<u32>() as usize;
        Self { outer: product(before), size: rest[0] as usize, inner: product(&rest[1..]) }
    }

    /// How many elements share one position on the axis.
    pub fn lanes(self) -> usize {
        self.outer * self.inner
    }

    pub fn axis_first(self, bits: &[u64]) -> Vec<u64> {
        gather(bits, vec![(self.size, self.inner), (self.outer, self.size * self.inner), (self.inner, 1)])
    }

    /// Takes each element from the position on the axis that `indices` gives, or from the last if there is no such.
    pub fn pick(self, bits: &[u64], indices: &[u64]) -> Vec<u64> {
        let slab = indices.len() / self.outer;
        let element = |(at, &index): (usize, &u64)| {
            bits[(at / slab * self.size + (index as usize).min(self.size - 1)) * self.inner + at % self.inner]
        };
        indices.iter().enumerate().map(element).collect()
    }

    /// Undoes `axis_first`.
    pub fn axis_back(self, bits: &[u64]) -> Vec<u64> {
        gather(bits, vec![(self.outer, self.inner), (self.size, self.lanes()), (self.inner, 1)])
    }
}

pub fn histogram(values: &[u64], mask: &[u64], bins: usize) -> Vec<u64> {
    let mut counts = vec![0; bins];
    for (&value, &counted) in values.iter().zip(mask) {
        if let Some(count) = counts.get_mut(value as usize) {
            *count += counted;
        }
    }
    counts
}

/// `acc + a @ b`. An F64 holds every product of narrower floats exactly, and every sum of I8 products.
pub fn dot(operands: [(&[u64], &Type); 3]) -> Vec<u64> {
    let [(_, a_ty), _, (_, acc_ty)] = operands;
    let [a, b, mut acc] = operands.map(|(bits, ty)| Vec::from_iter(bits.iter().map(|&bits| ty.elem.to_f64(bits))));
    let last = a_ty.rank() - 1;
    let (m, k, n) = (a_ty.shape[last - 1] as usize, a_ty.shape[last] as usize, acc_ty.shape[last] as usize);
    for (row, (a_row, acc_row)) in a.chunks_exact(k).zip(acc.chunks_exact_mut(n)).enumerate() {
        for (&factor, b_row) in a_row.iter().zip(b[row / m * k * n..].chunks_exact(n)) {
            add_scaled(acc_row, factor, b_row);
        }
    }
    acc.into_iter().map(|sum| acc_ty.elem.from_f64(sum)).collect()
}

fn add_scaled(sums: &mut [f64], factor: f64, row: &[f64]) {
    for (sum, element) in sums.iter_mut().zip(row) {
        *sum += factor * element;
    }
}
