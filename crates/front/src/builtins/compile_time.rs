//! Builtins that run while the kernel is compiled.

use std::rc::Rc;

use super::shape::shape_of;
use crate::diagnostic::{Result, bail};
use crate::lower::{Args, Lowering, Operator};
use crate::value::{Range, Val};
use crate::{DType, Diagnostic, ErrorKind};

pub fn range(args: Args, unrolled: bool) -> Result<Val> {
    // The compiler schedules loops by itself, so the hints after the step are accepted and unused.
    let [first, second, step, ..] = args.bind(
        1,
        [
            "arg1",
            "arg2",
            "step",
            "num_stages",
            "loop_unroll_factor",
            "disallow_acc_multi_buffer",
            "flatten",
            "warp_specialize",
            "disable_licm",
        ],
    )?;
    let step = if step.is_none() { Val::Int(1) } else { step };
    if step.as_int() == Some(0) {
        bail!("the step of a range must not be zero");
    }
    let bounds = if second.is_none() { [Val::Int(0), first, step] } else { [first, second, step] };
    if let Some(bound) = bounds.iter().find(|bound| bound.as_int().is_none() && !matches!(bound, Val::Tile(_))) {
        bail!("the bounds and step of a range must be integers, not {}", bound.kind());
    }
    Ok(Val::Range(Rc::new(Range { bounds, unrolled })))
}

pub fn static_assert(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [condition, message] = args.bind(1, ["cond", "msg"])?;
    if cx.truth(&condition)? {
        return Ok(Val::None);
    }
    let detail = if message.is_none() { String::new() } else { format!(": {message}") };
    Err(Diagnostic::new(ErrorKind::StaticAssertion, format!("static assertion failed{detail}")))
}

pub fn static_print(cx: &mut Lowering, args: Args) -> Result<Val> {
    let separator = args.keywords.iter().find(|(name, _)| name == "sep").map_or(" ".into(), |(_, sep)| sep.to_string());
    let line = args.positional.iter().map(|value| cx.show(value)).collect::<Vec<_>>().join(&separator);
    cx.host.print(&line);
    Ok(Val::None)
}

/// `count` for each warp that the launch asks for.
pub fn per_warp(cx: &mut Lowering, args: Args, count: i128) -> Result<Val> {
    args.bind(0, [])?;
    let warps =
        cx.options.warps.ok_or_else(|| Diagnostic::unsupported("asking for the number of warps without a launch"))?;
    Ok(Val::Int(count * i128::from(warps)))
}

pub fn pointer_type(_: &mut Lowering, args: Args) -> Result<Val> {
    let [element, ..] = args.bind(1, ["element_ty", "address_space", "const"])?;
    Ok(Val::DType(element.dtype("`element_ty`")?.pointer_to()))
}

pub fn block_type(_: &mut Lowering, args: Args) -> Result<Val> {
    let [element, shape] = args.bind(2, ["element_ty", "shape"])?;
    Ok(Val::BlockType(element.dtype("`element_ty`")?, shape_of(&shape)?))
}

pub fn constexpr_type(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [value] = args.bind(1, ["value"])?;
    // Checks the limits on size and nesting.
    cx.tuple(vec![value.clone()])?;
    Ok(Val::ConstantType(Rc::new(value)))
}

pub fn dtype(_: &mut Lowering, args: Args) -> Result<Val> {
    args.bind(1, ["name"])?[0].to_string().parse().map(Val::DType).map_err(Diagnostic::invalid)
}

pub fn get_int_dtype(_: &mut Lowering, args: Args) -> Result<Val> {
    let [width, signed] = args.bind(2, ["bitwidth", "signed"])?;
    let (width, signed) = (width.int("`bitwidth`")?, signed.flag("`signed`")?);
    match u32::try_from(width).ok().and_then(|width| DType::int(width, signed)) {
        Some(dtype) => Ok(Val::DType(dtype)),
        None => bail!("no integer type has {width} bits"),
    }
}

pub fn log2(_: &mut Lowering, args: Args) -> Result<Val> {
    let [value] = args.bind(1, ["i"])?;
    Ok(Val::Int(value.int("the argument")?.max(1).ilog2().into()))
}

pub fn len(_: &mut Lowering, args: Args) -> Result<Val> {
    match args.bind(1, ["x"])? {
        [ref tuple] if let Some(items) = tuple.as_tuple() => Ok(Val::Int(items.len() as i128)),
        [Val::Str(text)] => Ok(Val::Int(text.chars().count() as i128)),
        [other] => bail!("{} has no length", other.kind(); help "a tile's sizes are in its `.shape`"),
    }
}

pub fn int(_: &mut Lowering, args: Args) -> Result<Val> {
    let [value] = args.bind(1, ["x"])?;
    let int = match &value {
        Val::Float(float) => (float.abs() < i128::MAX as f64).then_some(*float as i128),
        Val::Str(text) => text.trim().parse().ok(),
        _ => value.as_int(),
    };
    int.map(Val::Int).ok_or_else(|| cannot_convert("int", &value))
}

pub fn float(_: &mut Lowering, args: Args) -> Result<Val> {
    let [value] = args.bind(1, ["x"])?;
    let float = if let Val::Str(text) = &value { text.trim().parse().ok() } else { value.as_float() };
    float.map(Val::Float).ok_or_else(|| cannot_convert("float", &value))
}

fn cannot_convert(function: &str, value: &Val) -> Diagnostic {
    let error = Diagnostic::invalid(format!("`{function}` cannot convert {}", value.kind()));
    if matches!(value, Val::Tile(_)) { error.help(format!("use `.to(tl.{function}32)`")) } else { error }
}

pub fn tuple(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [items] = args.bind(0, ["items"])?;
    let items = if items.is_none() { Vec::new() } else { cx.unroll(&items)? };
    cx.tuple(items)
}

/// Python's `min` or `max`, which on run-time values is the language's `function`.
pub fn extremum(cx: &mut Lowering, args: Args, beats: Operator, function: &str) -> Result<Val> {
    let [values, propagate_nan] = args.gather_from(0).bind(1, ["values", "propagate_nan"])?;
    let (first, rest) = match values.items() {
        [] | [Val::Tile(_)] => bail!("at least two values are needed"; help "to reduce a tile, use tl.min or tl.max"),
        [first, rest @ ..] => (first, rest),
    };
    let at_run_time = !values.tiles().is_empty();
    rest.iter().try_fold(first.clone(), |best, next| {
        if at_run_time {
            return cx.call_language(function, vec![best, next.clone(), propagate_nan.clone()]);
        }
        let wins = cx.operate(beats, next, &best)?;
        Ok(if cx.truth(&wins)? { next.clone() } else { best })
    })
}

pub fn isinstance(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [value, classes] = args.bind(2, ["value", "class"])?;
    let mut found = false;
    for class in classes.items() {
        found |= match if let Val::Builtin(name) = class { &*name.member } else { "" } {
            "int" => value.as_int().is_some(),
            "bool" => matches!(value, Val::Bool(_)),
            "float" => matches!(value, Val::Float(_)),
            "str" => matches!(value, Val::Str(_)),
            "tuple" | "list" => value.as_tuple().is_some(),
            // In a jit function, Triton unwraps a constexpr before it asks.
            "constexpr" => cx.in_python() && value.to_constant().is_some() && value.as_tuple().is_none(),
            "constexpr_type" => matches!(value, Val::ConstantType(_)),
            "block_type" => matches!(value, Val::BlockType(..)),
            "dtype" => matches!(value, Val::DType(_) | Val::BlockType(..)),
            "pointer_type" => matches!(value, Val::DType(dtype) if dtype.is_pointer()),
            "tensor" => matches!(&value, Val::Tile(_)) || matches!(&value, Val::Window(w) if !w.is_descriptor()),
            "tensor_descriptor" | "tensor_descriptor_base" => {
                matches!(&value, Val::Window(window) if window.is_descriptor())
            }
            _ if let Val::Object(class) = class
                && cx.host.class(*class).is_some() =>
            {
                matches!(&value, Val::Record(record) if record.class == *class)
            }
            _ => return Err(Diagnostic::unsupported(format_args!("`isinstance` with {}", class.kind()))),
        };
    }
    Ok(Val::Bool(found))
}

pub fn getattr(cx: &mut Lowering, args: Args) -> Result<Val> {
    let has_default = args.positional.len() == 3;
    let [owner, name, default] = args.bind(2, ["object", "name", "default"])?;
    match cx.find_attribute(&owner, &name.to_string())? {
        Some(value) => Ok(value),
        None if has_default => Ok(default),
        None => bail!("{} has no attribute `{name}`", owner.kind()),
    }
}

pub fn hasattr(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [owner, name] = args.bind(2, ["object", "name"])?;
    Ok(Val::Bool(cx.find_attribute(&owner, &name.to_string())?.is_some()))
}
