//! The generations of NVIDIA's instruction set, and which instructions each has.

use std::fmt;

use smalti_num::{AtomicOp, BinaryOp, CastOp, Scalar};

use crate::{Op, Special};

/// Each has all the instructions of those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Architecture {
    /// `mma.sync`, `ldmatrix`, `cp.async` and mbarriers. Its code runs on every later card.
    Sm80,
    /// Adds FP8. Its code runs on every later card too.
    Sm89,
    /// Adds WGMMA, TMA and clusters, and runs on Hopper alone.
    Sm90,
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Sm80 => "sm_80",
            Self::Sm89 => "sm_89",
            Self::Sm90 => "sm_90",
        })
    }
}

impl Architecture {
    pub fn has(self, op: Op) -> bool {
        use Op::*;
        use Scalar::{BF16, F64};
        self >= match op {
            NarrowPair(ty) | WidenPair(ty) | Mma { a: ty, .. } if ty.is_fp8() => Self::Sm89,
            Binary(BinaryOp::FAdd | BinaryOp::FSub | BinaryOp::FMul, BF16)
            | Cast(CastOp::Float, F64, BF16)
            | Atomic { op: AtomicOp::FAdd, ty: BF16, .. }
            | Special(self::Special::ClusterRank)
            | Elect
            | StoreMatrix { .. }
            | StoreRemote { .. }
            | ClusterSync
            | MbarrierArriveRemote
            | MbarrierArriveExpect
            | FenceAsyncProxy
            | FenceMbarrierInit
            | TensorLoad
            | TensorLoadMulticast
            | TensorStore
            | BulkCommit
            | BulkWait { .. }
            | PrefetchTensorMap
            | WgmmaFence
            | Wgmma(_)
            | WgmmaCommit
            | WgmmaWait(_)
            | GrowRegisters(_)
            | ShrinkRegisters(_)
            | AwaitPriorGrid
            | StartNextGrid => Self::Sm90,
            _ => Self::Sm80,
        }
    }
}
