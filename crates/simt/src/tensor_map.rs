//! The arguments of a launch, and the tensor maps among them.

/// How the 16-byte chunks of a row are permuted in shared memory: address bits 4 and up are XORed with bits 7 and
/// up, for as many bits as a row has chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Swizzle {
    None,
    Bytes32,
    Bytes64,
    Bytes128,
}

impl Swizzle {
    /// The address bits that the swizzle may flip.
    pub const fn mask(self) -> u32 {
        match self {
            Self::None => 0,
            Self::Bytes32 => 0x10,
            Self::Bytes64 => 0x30,
            Self::Bytes128 => 0x70,
        }
    }

    /// The length of a row of the pattern.
    pub(crate) const fn row_bytes(self) -> u32 {
        self.mask() + 16
    }

    pub const fn apply(self, address: u32) -> u32 {
        address ^ (address >> 3 & self.mask())
    }
}

/// A tiled tensor map, as `cuTensorMapEncodeTiled` takes it. Axis 0 is the contiguous one.
///
/// Elements are unsigned integers; outside the extents they read as zero and are not written. But a store writes
/// whole 16-byte chunks, so it must not reach the end of a row whose length is no multiple of 16 bytes.
/// Addresses wrap at 64 bits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorMap {
    pub base: u64,
    pub element_bytes: u32,
    pub rank: usize,
    pub extents: [u64; 5],
    /// In bytes. The first is unused.
    pub strides: [u64; 5],
    pub box_size: [u32; 5],
    pub swizzle: Swizzle,
}

impl TensorMap {
    /// The first rule of `cuTensorMapEncodeTiled` that this map breaks.
    pub(crate) fn broken_rule(&self) -> Option<&'static str> {
        if !(1..=5).contains(&self.rank) {
            return Some("its rank must be 1 to 5");
        }
        let (extents, strides) = (&self.extents[..self.rank], &self.strides[1..self.rank]);
        let row_bytes = u64::from(self.box_size[0]) * u64::from(self.element_bytes);
        let fits_swizzle = self.swizzle == Swizzle::None || row_bytes <= self.swizzle.row_bytes().into();
        let rules = [
            (matches!(self.element_bytes, 1 | 2 | 4 | 8), "its elements must have 1, 2, 4 or 8 bytes"),
            (self.base.is_multiple_of(16), "its base must be a multiple of 16"),
            (extents.iter().all(|extent| (1..=1 << 32).contains(extent)), "its extents must be 1 to 2^32"),
            (strides.iter().all(|stride| stride.is_multiple_of(16)), "its strides must be multiples of 16"),
            (strides.iter().all(|&stride| stride < 1 << 40), "its strides must be below 2^40"),
            (self.box_size[..self.rank].iter().all(|size| (1..=256).contains(size)), "its box sizes must be 1 to 256"),
            (row_bytes.is_multiple_of(16), "a row of its box must be a multiple of 16 bytes"),
            (fits_swizzle, "a row of its box must be no longer than the swizzle"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map(|(_, rule)| rule)
    }
}

/// The value of a kernel parameter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Argument {
    Bits(u64),
    TensorMap(TensorMap),
}
