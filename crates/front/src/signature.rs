//! The text form of a kernel's arguments.

use crate::diagnostic::{Result, bail};
use crate::{Argument, Constant, DType, Diagnostic};

/// Reads a signature such as `a=*bf16:16, n=i32:16, stride=1, eps=fp32, BLOCK=1024, CAUSAL=True`.
///
/// A type is a run-time argument, and `:16` after it says that 16 divides the integer or the address. A number, `True`,
/// `False`, `None`, a quoted string or `tl.float16` is a constant. `tensordesc<fp16[64,32]>` is a tensor descriptor.
pub fn parse_signature(signature: &str) -> Result<Vec<(String, Argument)>, Diagnostic> {
    let (mut in_brackets, mut quote) = (false, None);
    let entries = signature.split(|c| {
        match c {
            '\'' | '"' if quote.is_none_or(|open| open == c) => quote = quote.xor(Some(c)),
            '[' | ']' if quote.is_none() => in_brackets = c == '[',
            _ => {}
        }
        c == ',' && !in_brackets && quote.is_none()
    });
    let entry = |text: &str| match text.split_once('=') {
        Some((name, value)) if let Some(argument) = argument(value.trim()) => Ok((name.trim().to_owned(), argument)),
        _ => bail!("cannot read `{}` in the signature", text.trim();
            help "write each argument like x=*fp32:16, n=i32, BLOCK=64 or MODE='relu'"),
    };
    entries.filter(|text| !text.trim().is_empty()).map(entry).collect()
}

fn argument(text: &str) -> Option<Argument> {
    if let Some(constant) = constant(text) {
        return Some(Argument::Constant(constant));
    }
    if let Some(block) = text.strip_prefix("tensordesc<") {
        let (element, sizes) = block.strip_suffix("]>")?.split_once('[')?;
        let block_shape: Vec<u32> = sizes.split(',').map(|size| size.trim().parse().ok()).collect::<Option<_>>()?;
        let element: DType = element.parse().ok()?;
        // A descriptor's base and strides are multiples of 16 bytes.
        let stride = Argument::Value { dtype: DType::INT64, divisor: 16 / element.bits().div_ceil(8) };
        let mut strides = vec![stride; block_shape.len() - 1];
        strides.push(Argument::Constant(Constant::Int(1)));
        let base = Box::new(Argument::Value { dtype: element.pointer_to(), divisor: 16 });
        let shape = vec![Argument::Value { dtype: DType::INT32, divisor: 1 }; block_shape.len()];
        return Some(Argument::Descriptor { base, shape, strides, block_shape, pads_with_nan: false });
    }
    let (dtype, divisor) = text.split_once(':').unwrap_or((text, "1"));
    Some(Argument::Value { dtype: dtype.trim().parse().ok()?, divisor: divisor.trim().parse().ok()? })
}

fn constant(text: &str) -> Option<Constant> {
    let quoted = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    Some(match text {
        "None" => Constant::None,
        "True" | "False" => Constant::Bool(text == "True"),
        _ if let Some(inner) = quoted('"').or(quoted('\'')) => Constant::Str(inner.to_owned()),
        _ if let Some(path) = text.strip_prefix("tl.") => Constant::Language(path.to_owned()),
        _ => text.parse().map(Constant::Int).or_else(|_| text.parse().map(Constant::Float)).ok()?,
    })
}
