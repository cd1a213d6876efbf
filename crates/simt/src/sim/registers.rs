//! The registers of a warp.

use super::fault::Outcome;
use crate::{Operand, Reg, RegClass};

pub const LANES: usize = 32;

/// A value for each lane.
pub type Lanes = [u64; LANES];

/// A set of lanes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Mask(u32);

impl Mask {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u32::MAX);

    pub fn lanes(self) -> impl Iterator<Item = usize> {
        (0..LANES).filter(move |lane| self.0 >> lane & 1 != 0)
    }
}

/// What a register holds before its first write: a NaN in every type, and no valid address.
const GARBAGE: u64 = 0x7ffd_7ffd_7ffd_7ffd;

/// Storage is given out at a register's first write, since a specialised warp uses few of its kernel's registers.
pub struct Registers<'a> {
    classes: &'a [RegClass],
    /// Indices into `values`, which starts with a row of garbage for each class.
    rows: Vec<u32>,
    values: Vec<Lanes>,
}

impl<'a> Registers<'a> {
    const GARBAGE_ROWS: [RegClass; 4] = [RegClass::Pred, RegClass::B16, RegClass::B32, RegClass::B64];

    pub fn new(classes: &'a [RegClass]) -> Self {
        let values = Self::GARBAGE_ROWS.map(|class| [GARBAGE & class.mask(); LANES]).to_vec();
        Self { classes, rows: classes.iter().map(|&class| class as u32).collect(), values }
    }

    pub fn class(&self, reg: Reg) -> RegClass {
        self.classes[reg.0 as usize]
    }

    pub fn get(&self, reg: Reg) -> &Lanes {
        &self.values[self.rows[reg.0 as usize] as usize]
    }

    pub fn get_mut(&mut self, reg: Reg) -> &mut Lanes {
        let row = &mut self.rows[reg.0 as usize];
        if (*row as usize) < Self::GARBAGE_ROWS.len() {
            self.values.push(self.values[*row as usize]);
            *row = self.values.len() as u32 - 1;
        }
        &mut self.values[*row as usize]
    }

    pub fn read(&self, operand: Operand) -> Lanes {
        match operand {
            Operand::Reg(reg) => *self.get(reg),
            Operand::Imm(bits) => [bits; LANES],
        }
    }

    pub fn lane(&self, operand: Operand, lane: usize) -> u64 {
        match operand {
            Operand::Reg(reg) => self.get(reg)[lane],
            Operand::Imm(bits) => bits,
        }
    }

    /// The value of an operand on which the active lanes, of which there is one at least, must agree.
    pub fn uniform(&self, operand: Operand, active: Mask, what: &str) -> Outcome<u64> {
        let mut values = active.lanes().map(|lane| self.lane(operand, lane));
        let first = values.next().unwrap_or_default();
        ensure!(values.all(|value| value == first), Divergence, "the lanes of a warp disagree on {what}");
        Ok(first)
    }

    pub fn mask(&self, predicate: Reg) -> Mask {
        Mask(self.get(predicate).iter().enumerate().fold(0, |mask, (lane, &bit)| mask | (bit as u32) << lane))
    }

    pub fn write(&mut self, reg: Reg, active: Mask, values: &Lanes) {
        let row = self.get_mut(reg);
        if active == Mask::ALL {
            *row = *values;
        } else {
            active.lanes().for_each(|lane| row[lane] = values[lane]);
        }
    }
}
