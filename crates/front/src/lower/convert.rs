//! Changes of type and shape: literals to run-time values, casts, and broadcasting.

use std::rc::Rc;

use smalti_ir::{CastOp, CompareOp, Op, Scalar, Shape};

use super::Lowering;
use crate::diagnostic::{Result, bail};
use crate::value::{Record, Tile, Val};
use crate::{DType, Diagnostic, limits};

pub fn scalar_of(dtype: DType) -> Result<Scalar> {
    // The IR holds this one as a byte, which the prelude converts.
    let byte = (dtype == DType::FP8E4B15).then_some(Scalar::I8);
    dtype.scalar().or(byte).ok_or_else(|| Diagnostic::unsupported(format_args!("the type {dtype}")))
}

pub fn check_shape(sizes: impl IntoIterator<Item = i128>) -> Result<Shape> {
    let (mut shape, mut elements) = (Shape::new(), 1i128);
    for size in sizes {
        if size < 1 {
            bail!("each size of a tile must be at least 1, not {size}");
        }
        elements = elements.saturating_mul(size);
        if elements > limits::TILE_ELEMENTS.into() || shape.len() == limits::TILE_RANK {
            let (elements, rank) = (limits::TILE_ELEMENTS, limits::TILE_RANK);
            let error = Diagnostic::limit(format!("a tile may have at most {elements} elements and {rank} axes"));
            return Err(error.help("use smaller blocks, and loop over them"));
        }
        shape.push(size as u32);
    }
    Ok(shape)
}

/// The type that a number takes when nothing else decides it.
pub fn literal_type(value: &Val) -> Result<DType> {
    match *value {
        Val::Bool(_) => Ok(DType::INT1),
        Val::Int(int) => [DType::INT32, DType::UINT32, DType::INT64, DType::UINT64]
            .into_iter()
            .find(|dtype| (dtype.int_range().0..=dtype.int_range().1).contains(&int))
            .ok_or_else(|| Diagnostic::invalid(format!("{int} does not fit in 64 bits"))),
        Val::Float(float) => {
            let normal = f64::from(f32::MIN_POSITIVE)..=f64::from(f32::MAX);
            let narrow = !float.is_finite() || float == 0.0 || normal.contains(&float.abs());
            Ok(if narrow { DType::FP32 } else { DType::FP64 })
        }
        _ => bail!("expected a tile or a number, but found {}", value.kind()),
    }
}

impl Lowering<'_> {
    /// `value` as a run-time value.
    pub fn tile(&mut self, value: &Val) -> Result<Tile> {
        match value {
            Val::Tile(tile) => Ok(*tile),
            _ => self.tile_of(value, literal_type(value)?),
        }
    }

    /// `value` as a run-time value of this type. A number is rounded just once.
    pub fn tile_of(&mut self, value: &Val, dtype: DType) -> Result<Tile> {
        let scalar = scalar_of(dtype)?;
        let bits = match (value.as_int(), value.as_float()) {
            (_, Some(float)) if dtype == DType::INT1 => u64::from(float != 0.0),
            _ if dtype == DType::FP8E4B15 => return self.tile(value).and_then(|tile| self.cast(tile, dtype)),
            // Adding zero drops the sign of a negative zero, as Triton does.
            (_, Some(float)) if dtype.is_float() => scalar.from_f64(float + 0.0),
            (Some(int), _) => literal_type(value).map(|_| scalar.truncate(int as u64))?,
            _ => return self.tile(value).and_then(|tile| self.cast(tile, dtype)),
        };
        self.emit(Op::Const(bits), &[], dtype, &[])
    }

    /// Makes the numbers in `value` run-time values, as assignment and `return` do.
    pub(super) fn decay(&mut self, value: Val) -> Result<Val> {
        match &value {
            Val::Tuple(items) => {
                self.spend(items.len())?;
                Ok(Val::Tuple(items.iter().map(|item| self.decay(item.clone())).collect::<Result<_>>()?))
            }
            Val::Record(record) if record.layout.is_tuple => {
                let fields = self.decay(Val::Tuple(record.values.clone()))?;
                Ok(Val::Record(Rc::new(Record { values: fields.items().into(), ..Record::clone(record) })))
            }
            _ if value.is_number() => self.tile(&value).map(Val::Tile),
            _ => Ok(value),
        }
    }

    pub fn cast(&mut self, tile: Tile, to: DType) -> Result<Tile> {
        let from = tile.dtype;
        let op = if from != to && [from, to].contains(&DType::FP8E4B15) {
            let function = if from == DType::FP8E4B15 { "_from_fp8e4b15" } else { "_to_fp8e4b15" };
            let converted = self.call_language(function, vec![tile.into()])?;
            return self.tile_of(&converted, to);
        } else if scalar_of(to)? == scalar_of(from)? {
            return Ok(Tile { dtype: to, ..tile });
        } else if from.is_pointer() || to.is_pointer() {
            if from.is_float() || to.is_float() || !matches!(to.bits(), 1 | 64) {
                bail!("{from} cannot be converted to {to}"; help "pointers convert to and from 64-bit integers");
            } else if from.bits() != to.bits() {
                return self.cast_through(tile, DType::INT64, to);
            }
            CastOp::Bitcast
        } else if from.is_float() && to.is_float() {
            CastOp::Float
        } else if from.is_fp8() || to.is_fp8() {
            return self.cast_through(tile, DType::FP32, to);
        } else if to == DType::INT1 {
            let zero = self.emit(Op::Const(0), &[], from, &self.shape(tile))?;
            let op = if from.is_float() { CompareOp::FNe } else { CompareOp::Ne };
            return self.elementwise(Op::Compare(op), &[tile, zero], to);
        } else if from.is_float() {
            if to.is_signed() { CastOp::FloatToSigned } else { CastOp::FloatToUnsigned }
        } else if to.is_float() && from == DType::INT1 {
            return self.cast_through(tile, DType::INT32, to);
        } else if to.is_float() {
            if from.is_signed() { CastOp::SignedToFloat } else { CastOp::UnsignedToFloat }
        } else if to.bits() < from.bits() {
            CastOp::Truncate
        } else if from.is_signed() {
            CastOp::SignExtend
        } else {
            CastOp::ZeroExtend
        };
        self.apply_cast(op, tile, to)
    }

    fn cast_through(&mut self, tile: Tile, middle: DType, to: DType) -> Result<Tile> {
        let tile = self.cast(tile, middle)?;
        self.cast(tile, to)
    }

    pub fn apply_cast(&mut self, op: CastOp, tile: Tile, to: DType) -> Result<Tile> {
        match self.func.constant(tile.value) {
            Some(bits) => {
                let bits = op.apply(scalar_of(tile.dtype)?, scalar_of(to)?, bits);
                self.emit(Op::Const(bits), &[], to, &self.shape(tile))
            }
            None => self.elementwise(Op::Cast(op), &[tile], to),
        }
    }

    pub fn bitcast(&mut self, tile: Tile, to: DType) -> Result<Tile> {
        let from = tile.dtype;
        if scalar_of(from)? == scalar_of(to)? {
            Ok(Tile { dtype: to, ..tile })
        } else if from.is_pointer() || to.is_pointer() {
            self.cast(tile, to)
        } else if from.bits() == to.bits() {
            self.apply_cast(CastOp::Bitcast, tile, to)
        } else {
            bail!("a bitcast keeps the width, but {from} has {} bits and {to} has {}", from.bits(), to.bits())
        }
    }

    /// The same elements in another shape.
    pub fn reshape(&mut self, tile: Tile, shape: &[u32]) -> Result<Tile> {
        self.rearrange(Op::Reshape, tile, shape)
    }

    fn rearrange(&mut self, op: Op, tile: Tile, shape: &[u32]) -> Result<Tile> {
        match self.func.constant(tile.value) {
            _ if self.func.ty(tile.value).shape.as_slice() == shape => Ok(tile),
            Some(bits) => self.emit(Op::Const(bits), &[], tile.dtype, shape),
            None => self.emit(op, &[tile], tile.dtype, shape),
        }
    }

    pub fn broadcast_to(&mut self, mut tile: Tile, shape: &[u32]) -> Result<Tile> {
        let own = self.shape(tile);
        if own.len() > shape.len() || own.iter().rev().zip(shape.iter().rev()).any(|(&a, &b)| a != b && a != 1) {
            bail!("a tile of shape {own:?} cannot be broadcast to {shape:?}");
        }
        if !own.is_empty() {
            let padded: Shape = std::iter::repeat_n(1, shape.len() - own.len()).chain(own).collect();
            tile = self.reshape(tile, &padded)?;
        }
        self.rearrange(Op::Broadcast, tile, shape)
    }

    /// Brings tiles to one shape, by NumPy's rules.
    pub fn broadcast<const N: usize>(&mut self, mut tiles: [Tile; N]) -> Result<[Tile; N]> {
        let mut common = Shape::new();
        for &tile in &tiles {
            let (own, before) = (self.shape(tile), common.clone());
            common.insert_many(0, std::iter::repeat_n(1, own.len().saturating_sub(before.len())));
            for (size, &other) in common.iter_mut().rev().zip(own.iter().rev()) {
                if *size != other && *size != 1 && other != 1 {
                    bail!("the shapes {before:?} and {own:?} do not broadcast together";
                        help "add axes with `[:, None]` or `[None, :]`, so that sizes match or are 1");
                }
                *size = other.max(*size);
            }
        }
        check_shape(common.iter().map(|&size| size.into()))?;
        for tile in &mut tiles {
            *tile = self.broadcast_to(*tile, &common)?;
        }
        Ok(tiles)
    }

    /// The one element of a tile, which `what` has to be.
    pub fn single(&mut self, tile: Tile, what: &str) -> Result<Tile> {
        if self.func.ty(tile.value).elements() != 1 {
            bail!("{what} must be a scalar, not a tile of shape {:?}", self.shape(tile);
                help "use tl.where or a mask to decide by element, or reduce the tile first");
        }
        self.reshape(tile, &[])
    }
}
