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

/// The value of a kernel parameter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Argument {
    Bits(u64),
    TensorMap(TensorMap),
}
