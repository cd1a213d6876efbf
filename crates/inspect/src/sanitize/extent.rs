//! The bytes that belong to a tensor.

use std::ops::Range;

/// How a tensor's elements lie around its pointer.
#[derive(Clone, Debug)]
pub struct Layout {
    pub element_bytes: u64,
    /// Each one's size, and its stride in bytes.
    pub axes: Vec<(u64, i64)>,
}

pub struct Extent {
    pub span: Range<u64>,
    /// The axes that leave gaps, as sizes and strides, widest first.
    axes: Vec<(u64, u64)>,
    /// The bytes between two gaps.
    run: u64,
}

impl Extent {
    pub fn dense(span: Range<u64>) -> Self {
        Self { run: span.end.saturating_sub(span.start), span, axes: Vec::new() }
    }

    /// Where axes interleave, as those of sliding windows do, the gaps among them count as part of the tensor.
    pub fn of(address: u64, layout: &Layout) -> Self {
        if layout.axes.iter().any(|&(size, _)| size == 0) {
            return Self::dense(address..address);
        }
        let before = |&(size, stride): &(u64, i64)| (size - 1).saturating_mul(stride.min(0).unsigned_abs());
        let start = layout.axes.iter().map(before).fold(address, u64::saturating_sub);
        let mut all: Vec<_> = layout.axes.iter().map(|&(size, stride)| (size, stride.unsigned_abs())).collect();
        all.retain(|&(size, stride)| size > 1 && stride > 0);
        all.sort_by_key(|&(_, stride)| stride);
        let (mut axes, mut run, mut length) = (Vec::new(), layout.element_bytes, layout.element_bytes);
        for (size, stride) in all {
            let is_dense = stride < length || stride == length && axes.is_empty();
            length = length.saturating_add((size - 1).saturating_mul(stride));
            if is_dense {
                (axes, run) = (Vec::new(), length);
            } else {
                axes.insert(0, (size, stride));
            }
        }
        Self { span: start..start.saturating_add(length), axes, run }
    }

    pub fn holds(&self, address: u64, bytes: u64) -> bool {
        if !self.span.contains(&address) {
            return false;
        }
        let within = |offset: u64, &(size, stride): &(u64, u64)| (offset / stride < size).then_some(offset % stride);
        self.axes.iter().try_fold(address - self.span.start, within).is_some_and(|offset| offset + bytes <= self.run)
    }

    pub fn distance(&self, address: u64) -> u64 {
        self.span.start.saturating_sub(address).max(address.saturating_add(1).saturating_sub(self.span.end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_extent_holds_every_element_and_no_gap_unless_axes_interleave() {
        let (mut state, mut exact) = (1u64, 0);
        let mut below = |bound: u64| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) % bound
        };
        for _ in 0..2000 {
            let axes: Vec<_> = (0..below(4)).map(|_| (below(5), 4 * (below(41) as i64 - 20))).collect();
            let step = |all: Vec<i64>, &(size, stride): &(u64, i64)| {
                all.iter().flat_map(|start| (0..size as i64).map(move |at| start + at * stride)).collect()
            };
            let elements = axes.iter().fold(vec![4096], step);
            let mut sorted: Vec<_> = axes.iter().map(|&(size, stride)| (stride.abs(), size as i64)).collect();
            sorted.sort();
            let nests = sorted.windows(2).all(|pair| pair[0].0 * pair[0].1 <= pair[1].0);
            exact += u32::from(nests);
            let extent = Extent::of(4096, &Layout { element_bytes: 4, axes: axes.clone() });
            for address in (3000..5200).step_by(4) {
                let (held, is_element) = (extent.holds(address as u64, 4), elements.contains(&address));
                assert!(held == is_element || held && !nests, "{axes:?} at {address}");
            }
        }
        assert!(exact > 1000);
    }
}
