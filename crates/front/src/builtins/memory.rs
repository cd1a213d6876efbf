//! Loads, stores and atomics.

use smalti_ir::{AtomicOp, CacheHint, Eviction, MemoryHints, MemoryOrder, MemoryScope, Op};

use super::window;
use crate::DType;
use crate::diagnostic::{Result, bail};
use crate::lower::{Args, Lowering, Operator, by_class};
use crate::value::{Tile, Val};

const LOAD_CACHES: [(&str, CacheHint); 4] = [
    (".ca", CacheHint::AllLevels),
    (".cg", CacheHint::Global),
    (".cs", CacheHint::Streaming),
    (".cv", CacheHint::Volatile),
];
const STORE_CACHES: [(&str, CacheHint); 4] = [
    (".wb", CacheHint::WriteBack),
    (".cg", CacheHint::Global),
    (".cs", CacheHint::Streaming),
    (".wt", CacheHint::WriteThrough),
];
const EVICTIONS: [(&str, Eviction); 2] = [("evict_first", Eviction::First), ("evict_last", Eviction::Last)];
const ORDERS: [(&str, MemoryOrder); 4] = [
    ("relaxed", MemoryOrder::Relaxed),
    ("acquire", MemoryOrder::Acquire),
    ("release", MemoryOrder::Release),
    ("acq_rel", MemoryOrder::AcquireRelease),
];
const SCOPES: [(&str, MemoryScope); 3] =
    [("cta", MemoryScope::Block), ("gpu", MemoryScope::Device), ("sys", MemoryScope::System)];

/// Addresses, and which of them are touched.
#[derive(Clone, Copy)]
pub struct Access {
    pub pointer: Tile,
    pub mask: Tile,
    pub element: DType,
}

impl Access {
    fn new(cx: &mut Lowering, pointer: &Val, mask: &Val) -> Result<Self> {
        let (pointer, element) = pointer_of(pointer)?;
        let mask = cx.tile(if mask.is_none() { &Val::Bool(true) } else { mask })?;
        if mask.dtype != DType::INT1 {
            bail!("a mask must be boolean, not {}", mask.dtype; help "compare with zero first");
        }
        Ok(Self { pointer, mask, element })
    }

    /// A boolean takes a byte.
    fn stored_type(self) -> DType {
        if self.element == DType::INT1 { DType::INT8 } else { self.element }
    }

    pub fn load(self, cx: &mut Lowering, other: &Val, hints: MemoryHints) -> Result<Val> {
        let other = cx.tile(if other.is_none() { &Val::Int(0) } else { other })?;
        let other = cx.cast(other, self.stored_type())?;
        let operands = cx.broadcast([self.pointer, self.mask, other])?;
        let loaded = cx.elementwise(Op::Load(hints), &operands, self.stored_type())?;
        cx.cast(loaded, self.element).map(Val::Tile)
    }

    pub fn store(self, cx: &mut Lowering, value: &Val, hints: MemoryHints) -> Result<Val> {
        let operands = [self.pointer, self.fit(cx, self.mask)?, self.operand(cx, value)?];
        cx.effect(Op::Store(hints), &operands);
        Ok(Val::None)
    }

    /// A value to write, in the pointer's type and shape.
    fn operand(self, cx: &mut Lowering, value: &Val) -> Result<Tile> {
        let value = cx.tile(value)?;
        let value = cx.cast(value, self.stored_type())?;
        self.fit(cx, value)
    }

    fn fit(self, cx: &mut Lowering, tile: Tile) -> Result<Tile> {
        let (own, shape) = (cx.shape(tile), cx.shape(self.pointer));
        cx.broadcast_to(tile, &shape).or_else(|_| {
            bail!("a value or mask of shape {own:?} does not fit pointers of shape {shape:?}";
                help "give each element its own address by adding a tile of offsets to the pointer")
        })
    }

    /// The read-modify-write `tl.atomic_<name>`.
    pub fn update(self, cx: &mut Lowering, name: &str, value: &Val, sem: &Val, scope: &Val) -> Result<Val> {
        let element = self.element;
        let takes_half = name == "add" && element.is_float();
        if element.bits() < if takes_half { 16 } else { 32 } || element.is_pointer() {
            bail!("`atomic_{name}` does not take {element}");
        }
        let (mask, value) = (self.fit(cx, self.mask)?, self.operand(cx, value)?);
        let bits = bits_of(cx, value)?;
        let emit = |cx: &mut Lowering, op, mask, value: Tile| {
            cx.elementwise(atomic_op(op, sem, scope)?, &[self.pointer, mask, value], value.dtype)
        };
        let old = match name {
            "add" => emit(cx, by_class(element, [AtomicOp::Add, AtomicOp::Add, AtomicOp::FAdd]), mask, value)?,
            "min" | "max" => {
                let [signed, unsigned, reversed] = match name {
                    "min" => [AtomicOp::SMin, AtomicOp::UMin, AtomicOp::UMax],
                    _ => [AtomicOp::SMax, AtomicOp::UMax, AtomicOp::UMin],
                };
                if element.is_int() {
                    return emit(cx, if element.is_signed() { signed } else { unsigned }, mask, value).map(Val::Tile);
                }
                // Positive floats order as signed integers do, and negative ones opposite to unsigned integers.
                let negative = cx.arithmetic(Operator::Lt, &bits.into(), &Val::Int(0))?;
                let negative_mask = cx.arithmetic(Operator::And, &mask.into(), &negative.into())?;
                let positive_mask = cx.arithmetic(Operator::Xor, &mask.into(), &negative_mask.into())?;
                let if_positive = emit(cx, signed, positive_mask, bits)?;
                let if_negative = emit(cx, reversed, negative_mask, bits)?;
                cx.select(negative, if_negative, if_positive)?
            }
            "xchg" => emit(cx, AtomicOp::Exchange, mask, bits)?,
            "and" if element.is_int() => emit(cx, AtomicOp::And, mask, bits)?,
            "or" if element.is_int() => emit(cx, AtomicOp::Or, mask, bits)?,
            "xor" if element.is_int() => emit(cx, AtomicOp::Xor, mask, bits)?,
            _ => bail!("`atomic_{name}` does not take {element}"),
        };
        cx.bitcast(old, element).map(Val::Tile)
    }
}

/// The pointer that `value` has to be, and what it points to.
pub fn pointer_of(value: &Val) -> Result<(Tile, DType)> {
    match value {
        Val::Tile(tile) if let Some(element) = tile.dtype.pointee() => Ok((*tile, element)),
        _ => bail!("expected a pointer, but found {}", value.kind()),
    }
}

fn bits_of(cx: &mut Lowering, tile: Tile) -> Result<Tile> {
    cx.bitcast(tile, DType::int(tile.dtype.bits(), true).unwrap_or(tile.dtype))
}

fn atomic_op(op: AtomicOp, sem: &Val, scope: &Val) -> Result<Op> {
    let order = sem.choice("sem", &ORDERS)?.unwrap_or(MemoryOrder::AcquireRelease);
    Ok(Op::Atomic { op, order, scope: scope.choice("scope", &SCOPES)?.unwrap_or(MemoryScope::Device) })
}

fn hints(caches: &[(&str, CacheHint)], cache: &Val, eviction: &Val, volatile: bool) -> Result<MemoryHints> {
    let (cache, eviction) = (cache.choice("cache_modifier", caches)?, eviction.choice("eviction_policy", &EVICTIONS)?);
    Ok(MemoryHints { volatile, cache, eviction })
}

/// What a load or store touches, through pointers or through a block pointer.
fn access(cx: &mut Lowering, pointer: &Val, mask: &Val, boundary_check: &Val) -> Result<Access> {
    let checked = if boundary_check.is_none() { &[] } else { boundary_check.items() };
    match pointer {
        Val::Window(block) if !block.is_descriptor() => {
            if !mask.is_none() {
                bail!("a block pointer takes no `mask`"; help "use `boundary_check`");
            }
            let rank = block.block_shape.len();
            let axes = checked.iter().map(|axis| super::shape::axis_of(axis, rank)).collect::<Result<Vec<_>>>()?;
            window::access(cx, block, &block.offsets, |axis| axes.contains(&axis))
        }
        _ if !checked.is_empty() => bail!("`boundary_check` is for block pointers"; help "use `mask`"),
        _ => Access::new(cx, pointer, mask),
    }
}

pub fn load(cx: &mut Lowering, args: Args) -> Result<Val> {
    let names = [
        "pointer",
        "mask",
        "other",
        "boundary_check",
        "padding_option",
        "cache_modifier",
        "eviction_policy",
        "volatile",
    ];
    let [pointer, mask, mut other, boundary_check, padding, cache, eviction, volatile] = args.bind(1, names)?;
    if mask.is_none() && !other.is_none() {
        bail!("`other` has no meaning without a `mask`");
    }
    let hints = hints(&LOAD_CACHES, &cache, &eviction, volatile.flag("`volatile`")?)?;
    let access = access(cx, &pointer, &mask, &boundary_check)?;
    if let Some(nan) = window::pads_with_nan(&padding, access.element)? {
        if !matches!(pointer, Val::Window(_)) {
            bail!("`padding_option` is for block pointers"; help "use `other`");
        }
        other = window::padding(nan);
    }
    access.load(cx, &other, hints)
}

pub fn store(cx: &mut Lowering, args: Args) -> Result<Val> {
    let names = ["pointer", "value", "mask", "boundary_check", "cache_modifier", "eviction_policy"];
    let [pointer, value, mask, boundary_check, cache, eviction] = args.bind(2, names)?;
    let hints = hints(&STORE_CACHES, &cache, &eviction, false)?;
    access(cx, &pointer, &mask, &boundary_check)?.store(cx, &value, hints)
}

pub fn atomic(cx: &mut Lowering, args: Args, name: &str) -> Result<Val> {
    let [pointer, value, mask, sem, scope] = args.bind(2, ["pointer", "val", "mask", "sem", "scope"])?;
    Access::new(cx, &pointer, &mask)?.update(cx, name, &value, &sem, &scope)
}

pub fn compare_exchange(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [pointer, expected, value, sem, scope] = args.bind(3, ["pointer", "cmp", "val", "sem", "scope"])?;
    let access = Access::new(cx, &pointer, &Val::None)?;
    if access.element.bits() < 16 {
        bail!("`atomic_cas` does not take {}", access.element);
    }
    let (expected, value) = (access.operand(cx, &expected)?, access.operand(cx, &value)?);
    let operands = [access.pointer, access.fit(cx, access.mask)?, bits_of(cx, expected)?, bits_of(cx, value)?];
    let old = cx.elementwise(atomic_op(AtomicOp::CompareExchange, &sem, &scope)?, &operands, operands[3].dtype)?;
    cx.bitcast(old, access.element).map(Val::Tile)
}

pub fn fence(cx: &mut Lowering, args: Args, op: Op) -> Result<Val> {
    args.bind(0, [])?;
    cx.effect(op, &[]);
    Ok(Val::None)
}
