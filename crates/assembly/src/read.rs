//! PTX text to statements.

use crate::Result;

/// As much as the front end takes of any string.
const MOST_BYTES: usize = 1 << 16;

pub enum Statement {
    Open,
    Close,
    /// `.reg .type a, b<4>;`: the type, and each name with its count.
    Declare(String, Vec<(String, Option<u64>)>),
    Instruction(Instruction),
}

pub struct Instruction {
    pub guard: Option<Operand>,
    /// With its modifiers and types.
    pub opcode: String,
    pub operands: Vec<Operand>,
    pub text: String,
}

pub enum Operand {
    Register(String),
    /// `!p`
    Not(String),
    /// `_`
    Sink,
    Integer(u64),
    /// A decimal float, or `0d` and 16 digits.
    Double(f64),
    /// The digits after `0f`.
    Single(u32),
    /// `{a, b}`, or the two results `p|q`.
    Vector(Vec<Operand>),
    /// `[base + offset]`
    Address(String, u64),
}

pub fn statements(text: &str) -> Result<Vec<Statement>> {
    if text.len() > MOST_BYTES {
        bail!("the text may have at most {MOST_BYTES} bytes");
    }
    let text = with_plain_operands(&without_comments(text));
    let (mut rest, mut statements) = (text.trim(), Vec::new());
    while !rest.is_empty() {
        if let Some(after) = rest.strip_prefix(['{', '}']) {
            statements.push(if rest.starts_with('{') { Statement::Open } else { Statement::Close });
            rest = after;
        } else {
            let Some((line, after)) = rest.split_once(';') else { bail!("`{rest}` lacks its semicolon") };
            let line = line.split_whitespace().collect::<Vec<_>>().join(" ");
            if !line.is_empty() {
                statements.push(statement(&line).map_err(|reason| format!("{reason}, in `{line}`"))?);
            }
            rest = after;
        }
        rest = rest.trim_start();
    }
    Ok(statements)
}

fn without_comments(mut text: &str) -> String {
    let mut code = String::new();
    while let Some((at, _)) = text.match_indices('/').find(|(at, _)| text[at + 1..].starts_with(['/', '*'])) {
        code.extend([&text[..at], " "]);
        let end = if text[at..].starts_with("//") { "\n" } else { "*/" };
        text = text[at + 2..].split_once(end).map_or("", |(_, after)| after);
    }
    code + text
}

/// Spells `${1}` as `$1`.
fn with_plain_operands(text: &str) -> String {
    let mut parts = text.split("${");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |plain, part| plain + "$" + &part.replacen('}', "", 1))
}

fn statement(line: &str) -> Result<Statement> {
    if let Some(declaration) = line.strip_prefix(".reg") {
        let Some((ty, names)) = declaration.trim().strip_prefix('.').and_then(|rest| rest.split_once(' ')) else {
            bail!("a declaration needs a type and a name")
        };
        return Ok(Statement::Declare(ty.into(), names.split(',').map(declared).collect::<Result<_>>()?));
    }
    let word = |text: &'_ str| text.find([' ', '$', '{', '[']).filter(|&at| at > 0).unwrap_or(text.len());
    let (guard, rest) = match line.strip_prefix('@').and_then(|rest| rest.trim().split_once(' ')) {
        Some((guard, rest)) => (Some(simple_operand(guard)?), rest),
        None => (None, line),
    };
    let (opcode, rest) = rest.split_at(word(rest));
    if opcode.ends_with(':') || rest.trim().starts_with(':') || opcode.split('.').next() == Some("bra") {
        bail!("labels and branches are not supported on this target");
    }
    Ok(Statement::Instruction(Instruction {
        guard,
        opcode: opcode.into(),
        operands: operands(rest)?,
        text: line.into(),
    }))
}

fn declared(name: &str) -> Result<(String, Option<u64>)> {
    match name.trim().strip_suffix('>').and_then(|rest| rest.split_once('<')) {
        Some((stem, count)) => Ok((register(stem)?, Some(integer(count)?))),
        None => Ok((register(name)?, None)),
    }
}

fn operands(text: &str) -> Result<Vec<Operand>> {
    let mut in_braces = false;
    let separates = |c| {
        in_braces = c == '{' || in_braces && c != '}';
        c == ',' && !in_braces
    };
    text.trim().split_terminator(separates).map(|text| operand(text.trim())).collect()
}

fn operand(text: &str) -> Result<Operand> {
    let list = |text: &str, separator| text.split(separator).map(simple_operand).collect::<Result<_>>();
    if let Some(items) = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
        list(items, ',').map(Operand::Vector)
    } else if let Some(address) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        let (base, offset) = address.split_once('+').unwrap_or((address, "0"));
        Ok(Operand::Address(register(base)?, integer(offset)?))
    } else if text.contains('|') {
        list(text, '|').map(Operand::Vector)
    } else {
        simple_operand(text)
    }
}

fn simple_operand(text: &str) -> Result<Operand> {
    let text = text.trim();
    let (negative, digits) = text.strip_prefix('-').map_or((false, text), |rest| (true, rest.trim()));
    if !digits.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
        return match text.strip_prefix('!') {
            Some(name) => register(name).map(Operand::Not),
            None if text == "_" => Ok(Operand::Sink),
            None => register(text).map(Operand::Register),
        };
    }
    let sign = if negative { -1.0 } else { 1.0 };
    let float = match digits.to_ascii_lowercase().split_at_checked(2) {
        Some(("0f", hex)) if hex.len() == 8 => {
            u32::from_str_radix(hex, 16).ok().map(|bits| Operand::Single(bits ^ u32::from(negative) << 31))
        }
        Some(("0d", hex)) if hex.len() == 16 => {
            u64::from_str_radix(hex, 16).ok().map(|bits| Operand::Double(sign * f64::from_bits(bits)))
        }
        _ if digits.contains(['.', 'e', 'E']) => digits.parse().ok().map(|value: f64| Operand::Double(sign * value)),
        _ => None,
    };
    float.map_or_else(|| integer(text).map(Operand::Integer), Ok)
}

fn integer(text: &str) -> Result<u64> {
    let text = text.trim();
    let digits = text.strip_prefix('-').unwrap_or(text).trim().trim_end_matches('U').to_ascii_lowercase();
    let parsed = match digits.split_at_checked(2) {
        Some(("0x", hex)) => u64::from_str_radix(hex, 16),
        Some(("0b", binary)) => u64::from_str_radix(binary, 2),
        _ => u64::from_str_radix(&digits, if digits.starts_with('0') { 8 } else { 10 }),
    };
    let value = parsed.map_err(|_| format!("`{text}` is not a number"))?;
    Ok(if text.starts_with('-') { value.wrapping_neg() } else { value })
}

fn register(text: &str) -> Result<String> {
    let name = text.trim();
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_$%.".contains(c)) {
        bail!("`{name}` is not a register or a number");
    }
    Ok(name.into())
}
