//! An error about one instruction.

use std::fmt;

use crate::{Func, Inst, Loc, text};

/// Why a function is not valid, or why running it failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct Error {
    pub message: String,
    /// The text of the instruction at fault, if one is.
    pub instruction: Option<String>,
    /// The file that `loc` points into, if known.
    pub file: Option<String>,
    pub loc: Loc,
}

impl Error {
    /// An error that names the instruction's place in the source, and not its text.
    pub fn at(func: &Func, inst: Inst, message: String) -> Self {
        Self::located(func, func[inst].loc, message)
    }

    pub(crate) fn new(func: &Func, inst: Option<Inst>, message: String) -> Self {
        let loc = inst.map(|inst| func[inst].loc).unwrap_or_default();
        Self { instruction: inst.map(|inst| text::describe(func, inst)), ..Self::located(func, loc, message) }
    }

    fn located(func: &Func, loc: Loc, message: String) -> Self {
        let file = func.files.get(loc.file as usize).filter(|_| loc.line != 0).cloned();
        Self { message, instruction: None, file, loc }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = &self.file {
            write!(f, "{file}:{}:{}: ", self.loc.line, self.loc.column)?;
        }
        f.write_str(&self.message)?;
        self.instruction.iter().try_for_each(|instruction| write!(f, ", in `{instruction}`"))
    }
}
