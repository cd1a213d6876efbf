//! The registers of a warp.

use super::fault::Outcome;
use crate::{Operand, Reg, RegClass};

/// The lanes that are computed together: a warp of NVIDIA's, or one of the two *parts* of AMD's.
pub const LANES: usize = 32;

/// A value for each lane of a part.
pub type Lanes = [u64; LANES];

/// A set of lanes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Mask(u64);

impl Mask {
    pub const NONE: Self = Self(0);
    /// Of one part.
    pub const ALL: Self = Self(u32::MAX as u64);

    pub fn lanes(self) -> impl Iterator<Item = usize> {
        (0..64 - self.0.leading_zeros() as usize).filter(move |lane| self.0 >> lane & 1 != 0)
    }

    fn of_part(self, part: usize) -> Self {
        Self(self.0 >> (part * LANES) & Self::ALL.0)
    }
}

/// What a register holds before its first write: a NaN in every type, and no valid address.
const GARBAGE: u64 = 0x7ffd_7ffd_7ffd_7ffd;

/// Storage is given out at a register's first write, since a specialised warp uses few of its kernel's registers.
pub struct Registers<'a> {
    classes: &'a [RegClass],
    pub parts: usize,
    /// Where each register's parts start in `values`, which begins with garbage for each class.
    rows: Vec<u32>,
    values: Vec<Lanes>,
}

impl<'a> Registers<'a> {
    const GARBAGE_ROWS: [RegClass; 4] = [RegClass::Pred, RegClass::B16, RegClass::B32, RegClass::B64];

    pub fn new(classes: &'a [RegClass], lanes: usize) -> Self {
        let parts = lanes / LANES;
        let values = Self::GARBAGE_ROWS.iter().flat_map(|class| vec![[GARBAGE & class.mask(); LANES]; parts]).collect();
        Self { classes, parts, rows: classes.iter().map(|&class| class as u32 * parts as u32).collect(), values }
    }

    pub fn class(&self, reg: Reg) -> RegClass {
        self.classes[reg.0 as usize]
    }

    pub fn whole_warp(&self) -> Mask {
        Mask(u64::MAX >> (64 - self.parts * LANES))
    }

    pub fn get(&self, reg: Reg) -> &[u64] {
        self.values[self.rows[reg.0 as usize] as usize..][..self.parts].as_flattened()
    }

    pub fn get_mut(&mut self, reg: Reg) -> &mut [u64] {
        self.parts_mut(reg).as_flattened_mut()
    }

    fn parts_mut(&mut self, reg: Reg) -> &mut [Lanes] {
        let row = &mut self.rows[reg.0 as usize];
        if (*row as usize) < Self::GARBAGE_ROWS.len() * self.parts {
            self.values.extend_from_within(*row as usize..*row as usize + self.parts);
            *row = (self.values.len() - self.parts) as u32;
        }
        &mut self.values[*row as usize..][..self.parts]
    }

    /// For the instructions that only NVIDIA has, whose warps are one part.
    pub fn read(&self, operand: Operand) -> Lanes {
        self.read_part(operand, 0)
    }

    pub fn read_part(&self, operand: Operand, part: usize) -> Lanes {
        match operand {
            Operand::Reg(reg) => self.values[self.rows[reg.0 as usize] as usize + part],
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
        Mask(self.get(predicate).iter().enumerate().fold(0, |mask, (lane, &bit)| mask | bit << lane))
    }

    pub fn write(&mut self, reg: Reg, part: usize, active: Mask, values: &Lanes) {
        let (row, active) = (&mut self.parts_mut(reg)[part], active.of_part(part));
        if active == Mask::ALL {
            *row = *values;
        } else {
            active.lanes().for_each(|lane| row[lane] = values[lane]);
        }
    }
}
