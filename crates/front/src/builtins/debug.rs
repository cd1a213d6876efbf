//! Printing and assertions at run time.

use smalti_ir::Op;

use crate::DType;
use crate::diagnostic::{Result, bail};
use crate::lower::{Args, Lowering, Operator};
use crate::value::Val;

pub fn device_assert(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [condition, message, mask] = args.bind(1, ["cond", "msg", "mask"])?;
    if !cx.options.debug || matches!(condition, Val::Bool(true)) {
        return Ok(Val::None);
    }
    let mut holds = cx.tile_of(&condition, DType::INT1)?;
    if !mask.is_none() {
        let mask = cx.tile_of(&mask, DType::INT1)?;
        let exempt = cx.invert(mask)?;
        holds = cx.arithmetic(Operator::Or, &holds.into(), &exempt.into())?;
    }
    let message = if message.is_none() { String::new() } else { message.to_string() };
    cx.effect(Op::Assert { message: message.into() }, &[holds]);
    Ok(Val::None)
}

pub fn device_print(cx: &mut Lowering, mut args: Args) -> Result<Val> {
    let operands = args.positional.split_off(args.positional.len().min(1));
    let [prefix, hex] = args.bind(1, ["prefix", "hex"])?;
    let Val::Str(prefix) = prefix else {
        bail!("the first argument must be a string, not {}", prefix.kind(); help "write print(\"x\", x)");
    };
    if !prefix.chars().all(|c| c.is_ascii_graphic() || c.is_ascii_whitespace()) {
        bail!("{prefix:?} is not printable ASCII");
    }
    let (prefix, hex) = (punctuate(&prefix, !operands.is_empty()), hex.flag("`hex`")?);
    if operands.is_empty() {
        cx.effect(Op::Print { prefix: prefix.as_str().into(), hex, signed: false }, &[]);
    }
    for (position, operand) in operands.iter().enumerate() {
        let prefix = if operands.len() == 1 { prefix.clone() } else { format!("{prefix}(operand {position}) ") };
        let tile = cx.tile(operand)?;
        let tile = if tile.dtype.is_fp8() && !hex { cx.widen(tile)? } else { tile };
        cx.effect(Op::Print { prefix: prefix.into(), hex, signed: tile.dtype.is_signed() }, &[tile]);
    }
    Ok(Val::None)
}

/// Sets the user's prefix off from the indices before it and from the value after it.
fn punctuate(prefix: &str, has_value: bool) -> String {
    let label = prefix.strip_suffix(' ').unwrap_or(prefix);
    let text = if has_value { format!("{}: ", label.strip_suffix(':').unwrap_or(label)) } else { prefix.into() };
    if text.len() > 2 && !text.starts_with(' ') { format!(" {text}") } else { text }
}
