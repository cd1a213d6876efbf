//! An opcode's modifiers and types. Whoever runs an instruction takes those that it knows; any left over are refused.

use smalti_ir::Scalar;

use crate::Result;

#[derive(Clone, Copy, PartialEq)]
pub struct DataType {
    pub elem: Scalar,
    pub signed: bool,
    /// 2 for the packed types, such as `f16x2`.
    pub lanes: usize,
}

impl DataType {
    pub const PREDICATE: Self = Self::plain(Scalar::I1);
    pub const WORD: Self = Self::plain(Scalar::I32);

    pub const fn plain(elem: Scalar) -> Self {
        Self { elem, signed: false, lanes: 1 }
    }

    pub fn parse(name: &str) -> Option<Self> {
        let (single, lanes) = name.strip_suffix("x2").map_or((name, 1), |single| (single, 2));
        let elem = match single {
            "pred" => Scalar::I1,
            "b8" | "u8" | "s8" => Scalar::I8,
            "b16" | "u16" | "s16" => Scalar::I16,
            "b32" | "u32" | "s32" => Scalar::I32,
            "b64" | "u64" | "s64" => Scalar::I64,
            "e4m3" => Scalar::F8E4M3,
            "e5m2" => Scalar::F8E5M2,
            "f16" => Scalar::F16,
            "bf16" => Scalar::BF16,
            "f32" => Scalar::F32,
            "f64" => Scalar::F64,
            _ => return None,
        };
        let exists = match elem {
            Scalar::F8E4M3 | Scalar::F8E5M2 => lanes == 2,
            Scalar::I16 | Scalar::F16 | Scalar::BF16 | Scalar::F32 => true,
            _ => lanes == 1,
        };
        exists.then_some(Self { elem, signed: single.starts_with('s'), lanes })
    }

    pub fn bits(self) -> u32 {
        self.elem.bits() * self.lanes as u32
    }
}

pub struct Opcode<'t> {
    pub name: &'t str,
    text: &'t str,
    modifiers: Vec<&'t str>,
}

impl<'t> Opcode<'t> {
    pub fn new(text: &'t str) -> Self {
        let mut parts = text.split('.');
        Self { name: parts.next().unwrap_or_default(), text, modifiers: parts.collect() }
    }

    pub fn refusal(&self) -> String {
        format!("`{}` is not supported on this target", self.text)
    }

    /// Takes the first modifier that `meaning` knows.
    pub fn take_with<T>(&mut self, meaning: impl Fn(&'t str) -> Option<T>) -> Option<T> {
        let (at, meant) = self.modifiers.iter().enumerate().find_map(|(at, word)| Some((at, meaning(word)?)))?;
        self.modifiers.remove(at);
        Some(meant)
    }

    pub fn take_any(&mut self, words: &[&str]) -> Option<&'t str> {
        self.take_with(|word| words.contains(&word).then_some(word))
    }

    pub fn take(&mut self, word: &str) -> bool {
        self.take_any(&[word]).is_some()
    }

    pub fn take_type(&mut self) -> Result<DataType> {
        self.take_with(DataType::parse).ok_or_else(|| self.refusal())
    }

    /// For an instruction that the modifiers cannot change.
    pub fn ignore_modifiers(&mut self) {
        self.modifiers.clear();
    }

    pub fn finish(self) -> Result<()> {
        if self.modifiers.is_empty() { Ok(()) } else { Err(self.refusal()) }
    }
}
