//! What a tool may see of a running program, and change.

use crate::{Inst, Value};

/// A load, a store or an atomic that is about to happen. Elements are in row-major order.
pub struct Access<'a> {
    pub inst: Inst,
    pub pointers: &'a [u64],
    pub mask: &'a [u64],
    /// What a store or an atomic is given.
    pub values: &'a [u64],
    /// What a compare-and-exchange expects.
    pub expected: &'a [u64],
    pub(super) wraps: Option<&'a [u64]>,
}

impl Access<'_> {
    /// The instruction at which an index that this element's address is made of overflowed I32, if one did.
    pub fn overflow(&self, element: usize) -> Option<Inst> {
        self.wraps?[element].checked_sub(1).map(|inst| Inst::from_u32(inst as u32))
    }
}

pub trait Monitor {
    /// Shows a value's elements whenever it is defined, unless that is inside the region of a reduction or a scan.
    fn defined(&mut self, _value: Value, _elements: &[u64]) {}

    /// Comes before each instruction outside such regions. An error stops the program.
    fn executes(&mut self, _inst: Inst) -> Result<(), String> {
        Ok(())
    }

    /// Comes after each trip of a `While`. An error stops the program.
    fn repeats(&mut self, _inst: Inst) -> Result<(), String> {
        Ok(())
    }

    /// May give a narrower mask for the access to use.
    fn accesses(&mut self, _access: &Access) -> Option<Vec<u64>> {
        None
    }

    /// Whether overflow is to be followed through this integer, for [`Access::overflow`].
    fn is_index(&self, _value: Value) -> bool {
        false
    }
}

pub(super) struct Watch<'a>(pub &'a mut dyn FnMut(Value, &[u64]));

impl Monitor for Watch<'_> {
    fn defined(&mut self, value: Value, elements: &[u64]) {
        (self.0)(value, elements);
    }
}
