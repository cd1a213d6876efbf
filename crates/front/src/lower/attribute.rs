//! Attributes and methods.

use std::rc::Rc;

use super::{Args, Lowering};
use crate::diagnostic::{Result, bail};
use crate::names::Module;
use crate::value::{Val, Window};
use crate::{Constant, DType, Diagnostic, builtins};

impl Lowering<'_> {
    pub(super) fn attribute(&mut self, owner: &Val, name: &str) -> Result<Val> {
        self.find_attribute(owner, name)?
            .ok_or_else(|| Diagnostic::invalid(format!("{} has no attribute `{name}`", owner.kind())))
    }

    pub fn find_attribute(&mut self, owner: &Val, name: &str) -> Result<Option<Val>> {
        let method = || Some(Val::Method(Rc::new(owner.clone()), name.into()));
        Ok(match (owner, name) {
            (_, "target_info") if *owner == Module::Language.value() => {
                Some(self.import(&Constant::Language(name.into()))?)
            }
            (Val::Builtin(module), _) if module.member.is_empty() => module.module.member(name),
            (Val::Object(object) | Val::Function(object), _) => {
                let constant = self.host.attribute(*object, name).map_err(Diagnostic::invalid)?;
                let unwrapped = || (name == "value").then(|| owner.clone());
                constant.map(|constant| self.import(&constant)).transpose()?.or_else(unwrapped)
            }
            (Val::Record(record), _) if let Some(value) = self.record_attribute(record, name)? => Some(value),
            (Val::Tile(tile), "dtype") => Some(Val::DType(tile.dtype)),
            (Val::Tile(tile), "type") if self.shape(*tile).is_empty() => Some(Val::DType(tile.dtype)),
            (Val::Tile(tile), "type") => Some(Val::BlockType(tile.dtype, self.shape(*tile))),
            (Val::Tile(tile), "shape") => Some(Val::ints(&self.shape(*tile))),
            (Val::Tile(tile), "numel") => Some(Val::Int(self.func.ty(tile.value).elements() as i128)),
            (Val::Tile(_), "T") => Some(self.call_language("trans", vec![owner.clone()])?),
            (Val::Window(window), _) => self.window_attribute(window, name)?.or_else(|| {
                (matches!(name, "load" | "store" | "advance" | "gather" | "scatter") || name.starts_with("atomic_"))
                    .then(method)?
            }),
            (Val::DType(_) | Val::BlockType(..), "with_element_ty") => method(),
            (Val::DType(dtype), _) => dtype_attribute(*dtype, name).or_else(|| dtype_query(*dtype, name).and(method())),
            (Val::BlockType(dtype, _), "element_ty" | "scalar") => Some(Val::DType(*dtype)),
            (Val::BlockType(_, shape), "shape") => Some(Val::ints(shape)),
            (Val::BlockType(_, shape), "numel") => Some(Val::Int(shape.iter().product::<u32>().into())),
            (Val::BlockType(..), "get_block_shapes") => method(),
            (Val::BlockType(dtype, _), _) => dtype_query(*dtype, name).and(method()),
            // A constexpr is not told apart from the value inside it.
            (
                Val::None | Val::Bool(_) | Val::Int(_) | Val::Float(_) | Val::Str(_) | Val::Tuple(_) | Val::Record(_),
                "value",
            ) => Some(owner.clone()),
            (Val::Tuple(items), "type") if !owner.tiles().is_empty() => {
                Some(Val::Tuple(items.iter().map(|item| self.attribute(item, name)).collect::<Result<_>>()?))
            }
            (Val::Tuple(_), "values") => Some(owner.clone()),
            (Val::None | Val::Bool(_) | Val::Int(_) | Val::Float(_) | Val::Str(_) | Val::Tuple(_), "type") => {
                Some(Val::ConstantType(Rc::new(owner.clone())))
            }
            (Val::ConstantType(value), "value") => Some(Val::clone(value)),
            (Val::ConstantType(value), _) if value.is_number() => {
                let dtype = self.attribute(value, "dtype")?;
                self.find_attribute(&dtype, name)?
            }
            (Val::Int(_), "bit_length") | (Val::Tuple(_), "index" | "count") => method(),
            (Val::Str(_), "startswith" | "endswith" | "lower" | "upper" | "strip" | "split") => method(),
            // An argument that equals 1 arrives as a constant, and must still act as the integer it was.
            (Val::Int(_) | Val::Bool(_) | Val::Float(_), "dtype") => Some(Val::DType(self.tile(owner)?.dtype)),
            (Val::Int(_) | Val::Bool(_) | Val::Float(_), "shape") => Some(Val::ints(&[])),
            (Val::Tile(_) | Val::Int(_) | Val::Bool(_) | Val::Float(_), _) => match Module::Language.member(name) {
                _ if matches!(name, "to" | "logical_and" | "logical_or") => method(),
                Some(Val::Builtin(function)) if !function.member.is_empty() => method(),
                _ => None,
            },
            _ => None,
        })
    }

    fn window_attribute(&mut self, window: &Window, name: &str) -> Result<Option<Val>> {
        let Some(element) = window.base.dtype.pointee() else { return Ok(None) };
        Ok(Some(match (name, window.is_descriptor()) {
            ("dtype", true) => Val::DType(element),
            // So that `.dtype.element_ty` is the type to convert a stored value to.
            ("dtype" | "type", false) => Val::DType(window.base.dtype),
            ("block_shape", true) => Val::ints(&window.block_shape),
            ("block_type", true) => Val::BlockType(element, window.block_shape.clone()),
            ("strides", true) => Val::Tuple(window.strides.iter().map(|&stride| stride.into()).collect()),
            ("shape", true) => {
                let sizes = window.shape.iter().map(|&size| self.cast(size, DType::INT32).map(Val::Tile));
                Val::Tuple(sizes.collect::<Result<_>>()?)
            }
            _ => return Ok(None),
        }))
    }

    pub(super) fn call_method(&mut self, receiver: &Val, name: &str, mut args: Args) -> Result<Val> {
        let function = match (receiver, name) {
            (Val::Record(record), _) => {
                let function = self.attribute(&Val::Object(record.class), name)?;
                args.positional.insert(0, receiver.clone());
                return self.call(&function, args);
            }
            (Val::Str(_) | Val::Tuple(_), _) => {
                if let Some((keyword, _)) = args.keywords.first() {
                    bail!("pass `{keyword}` by position");
                }
                let name = Val::string(name)?;
                let caller =
                    self.ask_host("methodcaller", &Vec::from_iter([&name].into_iter().chain(&args.positional)))?;
                return self.call(&caller, vec![receiver.clone()].into());
            }
            (Val::BlockType(_, shape), "get_block_shapes") => return args.bind(0, []).map(|[]| Val::ints(shape)),
            (Val::DType(_), "with_element_ty") => return args.bind(1, ["element_ty"]).map(|[element]| element),
            (Val::BlockType(_, shape), "with_element_ty") => {
                return Ok(Val::BlockType(args.bind(1, ["scalar_ty"])?[0].dtype("the element's type")?, shape.clone()));
            }
            (Val::DType(dtype) | Val::BlockType(dtype, _), _) => {
                args.bind(0, [])?;
                let is_block = matches!(receiver, Val::BlockType(..));
                return match dtype_query(*dtype, name) {
                    Some(Val::Bool(_)) if is_block => Ok(Val::Bool(name == "is_block")),
                    Some(answer) => Ok(answer),
                    None => bail!("{dtype} has no method `{name}`"),
                };
            }
            (Val::Int(int), "bit_length") => {
                return args.bind(0, []).map(|[]| Val::Int((128 - int.unsigned_abs().leading_zeros()).into()));
            }
            (Val::Window(window), _) if window.is_descriptor() => {
                return builtins::descriptor_method(self, window, name, args);
            }
            (_, "to") => "cast",
            (_, "logical_and") => "_logical_and",
            (_, "logical_or") => "_logical_or",
            _ => name,
        };
        args.positional.insert(0, receiver.clone());
        self.call(&Val::Builtin(Module::Language.name(function)), args)
    }
}

fn dtype_attribute(dtype: DType, name: &str) -> Option<Val> {
    let int = |value: u32| Val::Int(value.into());
    match name {
        "scalar" | "value" => Some(Val::DType(dtype)),
        "element_ty" => dtype.pointee().map(Val::DType),
        "name" => Some(Val::Str(dtype.to_string().into())),
        "primitive_bitwidth" => Some(int(dtype.bits())),
        "itemsize" => Some(int(dtype.bits() / 8)),
        "int_bitwidth" if dtype.is_int() => Some(int(dtype.bits())),
        "fp_mantissa_width" => dtype.float_format().map(|(mantissa, _)| int(mantissa)),
        "exponent_bias" => dtype.float_format().map(|(_, bias)| int(bias)),
        _ => None,
    }
}

/// What a method of a type returns. None takes arguments.
fn dtype_query(dtype: DType, method: &str) -> Option<Val> {
    Some(Val::Bool(match method {
        "get_int_min_value" if dtype.is_int() => return Some(Val::Int(dtype.int_range().0)),
        "get_int_max_value" if dtype.is_int() => return Some(Val::Int(dtype.int_range().1)),
        "is_floating" => dtype.is_float(),
        "is_standard_floating" => dtype.is_float() && !dtype.is_fp8(),
        "is_fp8" => dtype.is_fp8(),
        "is_int" => dtype.is_int(),
        "is_int_signed" => dtype.is_signed(),
        "is_int_unsigned" => dtype.is_unsigned(),
        "is_bool" => dtype == DType::INT1,
        "is_ptr" => dtype.is_pointer(),
        "is_block" | "is_const" => false,
        _ => dtype == method.strip_prefix("is_")?.parse().ok()?,
    }))
}
