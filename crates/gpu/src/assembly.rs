//! How inline PTX takes its operands, by Triton's rules and with LLVM's constraints.

use smalti_ir::{Func, Inst, Scalar};
use smalti_simt::RegClass;

/// How many elements share a register: as many of a pack as fit in 32 bits.
pub fn elements_in_word(elem: Scalar, pack: u32) -> usize {
    if elem == Scalar::I1 { 1 } else { (32 / elem.bits()).clamp(1, pack) as usize }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Constraint {
    Register(RegClass),
    /// An input that starts in the output with this number.
    Tied(usize),
}

/// Those of the outputs' words, then those of the inputs', or what is wrong with them.
pub fn constraints(func: &Func, inst: Inst, list: &str, pack: u32) -> Result<Vec<Constraint>, String> {
    let data = &func[inst];
    let mut words = [0, 0];
    for (count, values) in words.iter_mut().zip([&data.results, &data.args]) {
        for elem in values.iter().map(|&value| func.ty(value).elem) {
            let each = elements_in_word(elem, pack);
            if !each.is_power_of_two() || !(pack as usize).is_multiple_of(each) {
                return Err(format!(
                    "a pack of {pack} does not fill whole registers with {}-bit elements",
                    elem.bits()
                ));
            }
            *count += pack as usize / each;
        }
    }
    let [outputs, inputs] = words;
    let read = |(position, text): (usize, &str)| {
        let letter = if position < outputs { text.strip_prefix("=&").or(text.strip_prefix('=')) } else { Some(text) };
        match letter.unwrap_or_default() {
            "b" => Some(Constraint::Register(RegClass::Pred)),
            "c" | "h" => Some(Constraint::Register(RegClass::B16)),
            "r" | "f" => Some(Constraint::Register(RegClass::B32)),
            "l" | "d" | "N" => Some(Constraint::Register(RegClass::B64)),
            number => number.parse().ok().filter(|&tied| tied < outputs && position >= outputs).map(Constraint::Tied),
        }
        .ok_or_else(|| {
            format!("`{text}` is no constraint for an {}", if position < outputs { "output" } else { "input" })
        })
    };
    let named = list.split(',').map(str::trim).filter(|text| !text.is_empty() && !text.starts_with('~'));
    match named.clone().count() {
        count if count == outputs + inputs => named.enumerate().map(read).collect(),
        count => Err(format!("there are {count} constraints for {outputs} output and {inputs} input registers")),
    }
}
