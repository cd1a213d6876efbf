//! Fits any number of batch axes into the few that a kernel has.

use crate::{Result, Tensor};

/// The most programs along a GPU's second and third axes.
pub const LONGEST_GRID_AXIS: u64 = 65535;

/// Views of tensors that have their first axes in common.
pub type Views<const N: usize> = [Option<Tensor>; N];

/// Calls `launch` with parts of the tensors in which their first `rank` axes have become one for each of `longest`,
/// and no longer than that. Axes are merged where all strides allow, so there is mostly one call.
pub fn in_batches<const N: usize>(
    tensors: [Option<&Tensor>; N],
    rank: usize,
    longest: &[u64],
    launch: &mut dyn FnMut(&Views<N>) -> Result<()>,
) -> Result<()> {
    let (mut views, mut rank) = (tensors.map(Option::<&Tensor>::cloned), rank);
    if first(&views).shape[..rank].contains(&0) {
        return Ok(());
    }
    rank = merge_axes(&mut views, rank, longest.last().copied().unwrap_or(1));
    for _ in rank..longest.len() {
        views = map(&views, |view| view.with_unit_axis(0));
    }
    split(&views, rank.saturating_sub(longest.len()), longest, 0, launch)
}

/// Drops the unit axes among the first `rank`, and joins neighbours up to `longest`. Returns how many are left.
pub fn merge_axes<const N: usize>(views: &mut Views<N>, mut rank: usize, longest: u64) -> usize {
    for axis in (0..rank).rev() {
        let shape = &first(views).shape;

        if shape[axis] == 1 {
            *views = map(views, |view| view.at(axis, 0));
        } else if axis + 1 < rank
            && shape[axis].saturating_mul(shape[axis + 1]) <= longest
            && views.iter().flatten().all(|view| view.merged(axis).is_some())
        {
            *views = views.each_ref().map(|view| view.as_ref()?.merged(axis));
        } else {
            continue;
        }
        rank -= 1;
    }
    rank
}

fn first<const N: usize>(views: &Views<N>) -> &Tensor {
    views.iter().flatten().next().expect("an operator has a tensor")
}

fn map<const N: usize>(views: &Views<N>, change: impl Fn(&Tensor) -> Tensor) -> Views<N> {
    views.each_ref().map(|view| view.as_ref().map(&change))
}

fn split<const N: usize>(
    views: &Views<N>,
    excess: usize,
    longest: &[u64],
    axis: usize,
    launch: &mut dyn FnMut(&Views<N>) -> Result<()>,
) -> Result<()> {
    if excess > 0 {
        let part = |index| split(&map(views, |view| view.at(0, index)), excess - 1, longest, 0, launch);
        return (0..first(views).shape[0]).try_for_each(part);
    }
    let Some(&most) = longest.get(axis) else { return launch(views) };
    chunks(first(views).shape[axis], most).try_for_each(|(start, length)| {
        split(&map(views, |view| view.narrowed(axis, start, length)), 0, longest, axis + 1, launch)
    })
}

/// The start and the length of each part of `size`.
pub fn chunks(size: u64, most: u64) -> impl Iterator<Item = (u64, u64)> {
    (0..size).step_by(most as usize).map(move |start| (start, most.min(size - start)))
}

/// The view of a tensor that is not optional.
pub fn given(view: &Option<Tensor>) -> &Tensor {
    view.as_ref().expect("it went in as `Some`")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::DType;

    fn addresses(tensor: &Tensor) -> Vec<u64> {
        match tensor.shape.first() {
            None => vec![tensor.address],
            Some(&size) => (0..size).flat_map(|index| addresses(&tensor.at(0, index))).collect(),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_pair_of_elements_comes_once(
            axes in prop::collection::vec((1..5u64, prop::sample::select(vec![0, 1, 2, 4, 6])), 0..5),
            longest in prop::collection::vec(1..9u64, 1..3),
        ) {
            let strided = Tensor::new(0, DType::INT8, axes);
            let dense = Tensor::contiguous(0, DType::INT8, &strided.shape);
            let pairs = |a: &Tensor, b: &Tensor| addresses(a).into_iter().zip(addresses(b)).collect::<Vec<_>>();
            let mut seen = Vec::new();
            in_batches([Some(&dense), Some(&strided)], dense.shape.len(), &longest, &mut |views| {
                let [Some(a), Some(b)] = views else { unreachable!() };
                assert!(a.shape.len() == longest.len() && a.shape.iter().zip(&longest).all(|(size, most)| size <= most));
                seen.extend(pairs(a, b));
                Ok(())
            }).unwrap();
            seen.sort();
            prop_assert_eq!(seen, pairs(&dense, &strided));
        }
    }
}
