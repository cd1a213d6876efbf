//! Seeds.

use std::hash::{BuildHasher, RandomState};

/// Differs on every call.
pub fn random_seed() -> u64 {
    RandomState::new().hash_one(())
}

/// The `index`th number of SplitMix64's stream from `seed`.
pub(crate) fn derive(seed: u64, index: u64) -> u64 {
    let x = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
