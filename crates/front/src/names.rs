//! The names that the language defines: its modules, its functions, and the builtins that it takes from Python.

use std::fmt;
use std::rc::Rc;

use crate::diagnostic::{Result, bail};
use crate::value::Val;
use crate::{DType, Diagnostic, builtins, limits, prelude};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Module {
    Language,
    Extra,
    Cuda,
    Libdevice,
    PropagateNan,
    Python,
    /// Operations that only the prelude can name.
    Intrinsics,
}

/// A member of a module, or the module itself if `member` is empty.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Name {
    pub module: Module,
    pub member: Rc<str>,
}

/// Members of `triton.language` that a kernel can name, but not call.
const NAMES_ONLY: &str = "const extern_elementwise slice tensor tensor_descriptor tensor_descriptor_base void";

impl Module {
    pub fn value(self) -> Val {
        Val::Builtin(self.name(""))
    }

    pub fn name(self, member: &str) -> Name {
        Name { module: self, member: member.into() }
    }

    pub fn member(self, member: &str) -> Option<Val> {
        use Module::*;
        let name = self.name(member);
        Some(match (self, member) {
            (Language, "core" | "math" | "random" | "standard") => Language.value(),
            (Language, "extra") => Extra.value(),
            (Language, "PropagateNan") => PropagateNan.value(),
            (Language, "TRITON_MAX_TENSOR_NUMEL") => Val::Int(limits::TILE_ELEMENTS.into()),
            (Language, "pi32_t") => Val::DType(DType::INT32.pointer_to()),
            (Language, _) if let Some(dtype) = DType::from_attribute(member) => Val::DType(dtype),
            (Extra, "cuda") => Cuda.value(),
            (Extra | Cuda, "libdevice") => Libdevice.value(),
            (PropagateNan, "NONE" | "ALL") | (Cuda | Libdevice, _) => Val::Builtin(name),
            _ if builtins::find(&name).is_some() || prelude::defines(&name) => Val::Builtin(name),
            (Language, _) if NAMES_ONLY.split(' ').any(|known| known == member) => Val::Builtin(name),
            _ => return None,
        })
    }
}

impl Name {
    /// The inverse of [`resolve`].
    pub fn path(&self) -> Option<String> {
        let module = match self.module {
            Module::Language => "core",
            Module::Extra => "extra",
            Module::Cuda => "extra.cuda",
            Module::Libdevice => "extra.libdevice",
            Module::PropagateNan => "PropagateNan",
            Module::Python | Module::Intrinsics => return None,
        };
        Some(format!("{module}.{}", self.member))
    }
}

/// What a dotted path inside the `language` module means.
pub fn resolve(path: &str) -> Result<Val> {
    path.split('.').filter(|part| !part.is_empty()).try_fold(Module::Language.value(), |value, part| match value {
        Val::Builtin(name)
            if name.member.is_empty()
                && let Some(member) = name.module.member(part) =>
        {
            Ok(member)
        }
        Val::Builtin(_) => Err(Diagnostic::unsupported(format_args!("`tl.{path}`"))),
        _ => bail!("`tl.{path}` does not exist"),
    })
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let module = match self.module {
            Module::Language => "tl",
            Module::Extra => "tl.extra",
            Module::Cuda => "tl.extra.cuda",
            Module::Libdevice => "libdevice",
            Module::PropagateNan => "tl.PropagateNan",
            Module::Python | Module::Intrinsics => return f.write_str(&self.member),
        };
        if self.member.is_empty() { f.write_str(module) } else { write!(f, "{module}.{}", self.member) }
    }
}
