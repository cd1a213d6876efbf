//! What the sanitizer found, in words.

use smalti_ir::{Inst, Op};

use super::races::Event;
use super::{Site, Subject};
use crate::{Place, element_bytes, place, program};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    OutOfBounds,
    Overflow,
    Race,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::OutOfBounds => "out of bounds",
            Self::Overflow => "32-bit overflow",
            Self::Race => "race",
        }
    }
}

/// The first fault of one kind at one access.
#[derive(Clone, Debug)]
pub struct Finding {
    pub kind: Kind,
    pub place: Place,
    pub message: String,
    /// The other access of a race, or the arithmetic that overflowed.
    pub related: Option<Place>,
    /// How many elements, of all programs, have the same fault.
    pub count: u64,
}

/// An element of an access.
#[derive(Clone, Copy)]
pub struct Culprit {
    pub program: u64,
    pub inst: Inst,
    pub address: u64,
}

impl Subject<'_> {
    pub(super) fn out_of_bounds(&self, culprit: Culprit, site: &Site) -> Finding {
        let Culprit { address, inst, .. } = culprit;
        let Some(argument) = self.nearest(site, address) else {
            return self.finding(
                Kind::OutOfBounds,
                culprit,
                format!("{} in no tensor", self.deed(culprit, site)),
                None,
            );
        };
        let (span, bytes) = (&self.extent(argument).span, element_bytes(self.func, inst));
        let holds = |other: &usize| self.extents[*other].as_ref().is_some_and(|extent| extent.holds(address, bytes));
        let position = match () {
            () if span.is_empty() => "which is empty".into(),
            () if address < span.start => format!("{} before its start", count((span.start - address).div_ceil(bytes))),
            () if address.saturating_add(bytes) <= span.end => "in a gap between its elements".into(),
            () => {
                format!("{} past its last", count((address - span.start) / bytes + 1 - (span.end - span.start) / bytes))
            }
        };
        let shape = self.layouts.get(argument).and_then(Option::as_ref).map_or(String::new(), |layout| {
            let sizes: Vec<_> = layout.axes.iter().map(|axis| axis.0).collect();
            let strides: Vec<_> = layout.axes.iter().map(|axis| axis.1 / layout.element_bytes as i64).collect();
            format!(" (shape {sizes:?}, strides {strides:?})")
        });
        let neighbour = (0..self.extents.len()).find(holds).map(|other| format!(", and in `{}`", self.name(other)));
        let message = format!("{}, {position}{shape}{}", self.deed(culprit, site), neighbour.unwrap_or_default());
        self.finding(Kind::OutOfBounds, culprit, message, None)
    }

    pub(super) fn overflow(&self, culprit: Culprit, site: &Site, arithmetic: Inst) -> Finding {
        let message = format!(
            "{}, because its offset overflowed on line {}. Convert a factor with `.to(tl.int64)` first",
            self.deed(culprit, site),
            self.func[arithmetic].loc.line
        );
        self.finding(Kind::Overflow, culprit, message, Some(arithmetic))
    }

    pub(super) fn race(&self, culprit: Culprit, site: &Site, other: Event) -> Finding {
        let (who, what, line) = (self.who(other.program), self.verb(other.inst), self.func[other.inst].loc.line);
        let message =
            format!("{}, which {who} {what} on line {line}, and nothing orders the two", self.deed(culprit, site));
        self.finding(Kind::Race, culprit, message, Some(other.inst))
    }

    fn finding(&self, kind: Kind, culprit: Culprit, message: String, related: Option<Inst>) -> Finding {
        let related = related.map(|inst| place(self.func, inst));
        Finding { kind, place: place(self.func, culprit.inst), message, related, count: 0 }
    }

    /// As in "program (3, 0, 0) reads `x` at offset 100".
    fn deed(&self, Culprit { program, inst, address }: Culprit, site: &Site) -> String {
        let what = self.nearest(site, address).map_or(format!("address {address:#x}"), |argument| {
            let offset = address.wrapping_sub(self.launch.arguments[argument]) as i64;
            format!("`{}` at offset {}", self.name(argument), offset.div_euclid(element_bytes(self.func, inst) as i64))
        });
        format!("{} {} {what}", self.who(program), self.verb(inst))
    }

    fn nearest(&self, site: &Site, address: u64) -> Option<usize> {
        site.tensors.iter().copied().min_by_key(|&argument| self.extent(argument).distance(address))
    }

    fn name(&self, argument: usize) -> &str {
        &self.func.params[argument].name
    }

    fn who(&self, number: u64) -> String {
        let [x, y, z] = program(self.launch.grid, number);
        format!("program ({x}, {y}, {z})")
    }

    fn verb(&self, inst: Inst) -> &'static str {
        match self.func[inst].op {
            Op::Load(_) => "reads",
            Op::Store(_) => "writes",
            _ => "atomically updates",
        }
    }
}

fn count(elements: u64) -> String {
    format!("{elements} element{}", if elements == 1 { "" } else { "s" })
}
