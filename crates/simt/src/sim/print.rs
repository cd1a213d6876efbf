//! The little of C's `printf` that compiled kernels use.

use std::io::Write;

/// Takes `%%`, and `u`, `d`, `x` and `f` with a width, the flag `0` and `ll`. Each argument is zero-extended.
pub fn print(format: &str, mut arguments: impl Iterator<Item = u64>) {
    let (mut line, mut rest) = (String::new(), format);
    while let Some((before, after)) = rest.split_once('%') {
        let (flags, after) = after.split_at(after.find(['%', 'u', 'd', 'x', 'f']).unwrap_or(after.len()));
        let (conversion, after) = after.split_at(after.len().min(1));
        let bits = if conversion == "%" { 0 } else { arguments.next().unwrap_or(0) };
        let text = match conversion {
            "u" => bits.to_string(),
            "d" => (bits as i64).to_string(),
            "x" => format!("{bits:x}"),
            "f" => format!("{:.6}", f64::from_bits(bits)).to_lowercase(),
            _ => conversion.to_owned(),
        };
        let width: usize = flags.trim_end_matches('l').parse().unwrap_or(0);
        let padding = (if flags.starts_with('0') { "0" } else { " " }).repeat(width.saturating_sub(text.len()));
        line.extend([before, &padding, &text]);
        rest = after;
    }
    // As on a card, a closed output does not stop the kernel.
    let _ = std::io::stdout().write_all((line + rest).as_bytes());
}
