//! The operations, each with its operands, results and regions.

use std::sync::Arc;

use smallvec::SmallVec;
use smalti_num::{AtomicOp, BinaryOp, CacheHint, CastOp, CompareOp, Eviction, MemoryOrder, MemoryScope, UnaryOp};

/// What an instruction does. Nothing broadcasts implicitly: the operands of an elementwise or memory operation
/// have one shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Every element of the result has this bit pattern.
    Const(u64),
    /// An I32 scalar, for axis 0, 1 or 2 of the grid.
    ProgramId(u8),
    NumPrograms(u8),
    /// The one-axis I32 tile 0, 1, 2, ...
    Iota,

    /// `(x)`, where x is a scalar, or has the result's rank and size 1 on the axes that grow.
    Broadcast,
    /// `(x)`: the same elements in row-major order. Also adds and drops axes of size 1, down to a scalar.
    Reshape,
    /// `(x)`: axis `i` of the result is axis `order[i]` of x.
    Permute(SmallVec<[u8; 4]>),
    /// `(source, index)`: each element is the source's at the same coordinates, but for `index` along the axis. The
    /// index is I32 and has the result's shape, which is the source's on the other axes. An index out of range gives
    /// an unspecified value, and never faults.
    ///
    /// This is the one general movement of data. Back ends recognise indices that depend on the coordinates alone.
    Gather {
        axis: u8,
    },

    Unary(UnaryOp),
    Binary(BinaryOp),
    Compare(CompareOp),
    Cast(CastOp),
    /// `(condition, if_true, if_false)`
    Select,
    /// `(a, b, c)`: `a * b + c`, rounded once.
    Fma,
    /// `(pointer, index)`: `pointer + index * stride` bytes. The index is a signed I32 or I64.
    Offset {
        stride: u32,
    },
    /// `(x)`: x, with the user's promise that its runs of consecutive values start at multiples of these, by axis.
    /// A scalar has one entry.
    MultipleOf(SmallVec<[u32; 4]>),
    /// `(x)`: x, with the user's promise that it counts up by one in aligned runs of these lengths, by axis.
    Contiguous(SmallVec<[u32; 4]>),

    /// `(pointer, mask, other)`. Where the mask is false nothing is read and the result is `other`. Never of I1.
    /// A program sees its own earlier stores.
    Load(MemoryHints),
    /// `(pointer, mask, value)`. Of several elements with one address, any one wins.
    Store(MemoryHints),
    /// `(pointer, mask, value)`, or `(pointer, mask, expected, value)` to compare and exchange.
    /// Gives the old values, and zero where the mask is false.
    Atomic {
        op: AtomicOp,
        order: MemoryOrder,
        scope: MemoryScope,
    },

    /// `(a, b, acc)`: `acc + a @ b` for `[M, K]`, `[K, N]` and `[M, N]`, all with one leading batch axis or none.
    /// a and b have one type, or are both FP8. acc is I32 for (signed) I8, F64 for F64, and otherwise F32.
    Dot(DotPrecision),
    /// `(x1, ..., xn)` of one shape, giving n results without the axis. The region takes the scalars
    /// `(a1, ..., an, b1, ..., bn)` and yields n. It is associative and commutative, and holds only scalar
    /// constants and elementwise operations; it may use scalars from outside.
    Reduce {
        axis: u8,
    },
    /// The inclusive scan, with a region like `Reduce`'s that need not be commutative: the `a`s come earlier in the
    /// scan's direction.
    Scan {
        axis: u8,
        reverse: bool,
    },
    /// `(values, mask)` of one axis, giving one axis of any size, both I32: element `i` counts the values that equal
    /// `i` where the mask holds.
    Histogram,
    /// `(x1, ..., xn)` giving m results, all of one shape: PTX that is run on each `pack` elements, with LLVM's
    /// operand constraints. If it is `pure` it has no effect, so it may be dropped when no result is used.
    Assembly {
        text: Arc<str>,
        constraints: Arc<str>,
        pure: bool,
        pack: u32,
    },

    /// `(start, end, step, init...)`, with signed I32 or I64 bounds of one type. The region takes
    /// `(index, carried...)` and yields the next `carried...`, whose last values are the results. It counts as
    /// Python's `range` does, with no overflow near the end of the type; a step of zero gives no trips.
    For,
    /// `(init...)`. The first region takes `(carried...)` and yields one I1 scalar. While that holds, the second
    /// takes `(carried...)` and yields the next ones. The results are the last.
    While,
    /// `(condition)`, an I1 scalar. Two regions with no parameters yield the results.
    If,

    /// `(x)`: writes the line `pid (X, Y, Z) idx (I, J)<prefix><element>` to the standard output for each element, as
    /// [`print`](crate::print) spells it. `()`: writes the line `pid (X, Y, Z)<prefix>`.
    Print {
        prefix: Arc<str>,
        hex: bool,
        signed: bool,
    },
    /// `(condition)`, an I1 of any shape. If any element is false, the launch stops with the message.
    Assert {
        message: Arc<str>,
    },

    /// Orders the memory accesses of a program's threads. Back ends already do that, so it only fences code motion.
    Barrier,
    /// Waits until the kernel launched before this one has finished, under programmatic dependent launch.
    AwaitPriorGrid,
    /// Lets the next kernel start, under programmatic dependent launch.
    StartNextGrid,
}

impl Op {
    /// Whether each element of the one result depends on the same element of each operand, and on nothing else.
    pub fn is_elementwise(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Unary(_) | Binary(_) | Compare(_) | Cast(_) | Select | Fma | Offset { .. } | MultipleOf(_) | Contiguous(_)
        )
    }

    /// Whether it only rearranges the elements of its one operand.
    pub fn is_rearrangement(&self) -> bool {
        matches!(self, Op::Broadcast | Op::Reshape | Op::Permute(_))
    }

    /// Whether its results depend on its operands alone, and it has no effect. Control flow and assembly, which
    /// may have any number of results, never count as pure.
    pub fn is_pure(&self) -> bool {
        use Op::*;
        self.is_elementwise()
            || self.is_rearrangement()
            || matches!(self, Const(_) | ProgramId(_) | NumPrograms(_) | Iota)
            || matches!(self, Gather { .. } | Dot(_) | Reduce { .. } | Scan { .. } | Histogram)
    }
}

/// How exact the products of F32 operands must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DotPrecision {
    Ieee,
    /// A back end may drop the low 13 bits of each operand. Only tensor cores do.
    Tf32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct MemoryHints {
    /// The access happens exactly where and as often as written.
    pub volatile: bool,
    pub cache: Option<CacheHint>,
    pub eviction: Option<Eviction>,
}
