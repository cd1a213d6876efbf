//! Rules that shorten chains of rearrangements and keep broadcasts last.

use smallvec::SmallVec;
use smalti_ir::{Op, Shape, Type, Value, Values};

use super::Simplifier;

impl Simplifier<'_> {
    pub(super) fn rearrange(&mut self, op: &Op, x: Value, ty: &Type) -> Option<Value> {
        let from = self.func.ty(x).clone();
        if let Some(bits) = self.func.constant(x) {
            return Some(self.constant(ty, bits));
        }
        Some(match (op, self.made_by(x)) {
            (Op::Permute(order), _) if keeps_order(order, &from.shape) => self.reshape(x, &ty.shape),
            (Op::Broadcast | Op::Reshape, _) if from == *ty => x,
            // A single element is spread from a scalar, whatever rank it had.
            _ if from.elements() == 1 && !from.is_scalar() && !ty.is_scalar() => {
                let scalar = self.reshape(x, &[]);
                self.broadcast(scalar, &ty.shape)
            }
            (Op::Reshape, _) if from.is_scalar() => self.broadcast(x, &ty.shape),
            (_, Some((Op::Broadcast, inner))) if *op == Op::Broadcast || self.func.ty(inner[0]).is_scalar() => {
                self.broadcast(inner[0], &ty.shape)
            }
            (Op::Reshape, Some((Op::Reshape, inner))) => self.reshape(inner[0], &ty.shape),
            (Op::Reshape, Some((Op::Broadcast, inner))) if long_axes(&from.shape).eq(long_axes(&ty.shape)) => {
                let source = self.func.ty(inner[0]).shape.iter().zip(&from.shape);
                let mut sizes = source.filter(|(_, grown)| **grown > 1).map(|(&size, _)| size);
                let shape: Option<Shape> =
                    ty.shape.iter().map(|&size| if size > 1 { sizes.next() } else { Some(1) }).collect();
                let small = self.reshape(inner[0], &shape?);
                self.broadcast(small, &ty.shape)
            }
            (Op::Permute(order), Some((Op::Broadcast, inner))) => {
                let small = self.permute(inner[0], order.clone());
                self.broadcast(small, &ty.shape)
            }
            (Op::Permute(order), Some((Op::Permute(first), inner))) => {
                self.permute(inner[0], order.iter().map(|&axis| first[usize::from(axis)]).collect())
            }
            _ => return None,
        })
    }

    /// A gather from a tile that does not vary along the axis needs no index.
    pub(super) fn gather(&mut self, axis: usize, source: Value, ty: &Type) -> Option<Value> {
        if let Some(bits) = self.func.constant(source) {
            return Some(self.constant(ty, bits));
        }
        let small = if let Some((Op::Broadcast, inner)) = self.made_by(source) { inner[0] } else { source };
        self.func.ty(small).shape.get(axis).is_none_or(|&size| size == 1).then(|| self.broadcast(small, &ty.shape))
    }

    /// Does an elementwise operation on the smallest tile that its operands vary over, and broadcasts the result.
    pub(super) fn before_broadcast(&mut self, op: &Op, args: &[Value], ty: &Type) -> Option<Value> {
        // A promise speaks of the axes that it was made about.
        if ty.is_scalar() || matches!(op, Op::MultipleOf(_) | Op::Contiguous(_)) {
            return None;
        }
        let mut shape: Shape = ty.shape.iter().map(|_| 1).collect();
        let mut sources = Values::new();
        for &arg in args {
            let data = self.func.producer(arg)?;
            match data.op {
                Op::Const(_) => sources.push(arg),
                Op::Broadcast => {
                    sources.push(data.args[0]);
                    for (size, &varies) in shape.iter_mut().zip(&self.func.ty(data.args[0]).shape) {
                        *size = varies.max(*size);
                    }
                }
                _ => return None,
            }
        }
        if shape.iter().all(|&size| size == 1) {
            shape.clear();
        } else if shape == ty.shape {
            return None;
        }
        let shrink = |source: Value| match self.func.constant(source) {
            Some(bits) => self.constant(&Type::tile(self.func.ty(source).elem, &shape), bits),
            None => self.broadcast(source, &shape),
        };
        let args: Values = sources.into_iter().map(shrink).collect();
        let small = self.emit(op.clone(), &args, Type::tile(ty.elem, &shape));
        Some(self.broadcast(small, &ty.shape))
    }

    fn broadcast(&mut self, x: Value, shape: &[u32]) -> Value {
        self.emit(Op::Broadcast, &[x], Type::tile(self.func.ty(x).elem, shape))
    }

    fn reshape(&mut self, x: Value, shape: &[u32]) -> Value {
        self.emit(Op::Reshape, &[x], Type::tile(self.func.ty(x).elem, shape))
    }

    fn permute(&mut self, x: Value, order: SmallVec<[u8; 4]>) -> Value {
        let from = self.func.ty(x);
        let ty = Type { elem: from.elem, shape: order.iter().map(|&axis| from.shape[usize::from(axis)]).collect() };
        self.emit(Op::Permute(order), &[x], ty)
    }
}

fn long_axes(shape: &[u32]) -> impl Iterator<Item = u32> {
    shape.iter().copied().filter(|&size| size > 1)
}

/// Whether a permutation only moves axes of size 1.
fn keeps_order(order: &[u8], shape: &[u32]) -> bool {
    order.iter().filter(|&&axis| shape[usize::from(axis)] > 1).is_sorted()
}
