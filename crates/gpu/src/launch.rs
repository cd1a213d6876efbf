//! From the user's launch to the hardware's: the grid, and the parameters that the host computes.
//!
//! A kernel's parameters are the user's arguments, then the tensor maps, then, if its blocks stay, the user's grid.

use smalti_ir::launch::{HostExpr, Launch};
use smalti_simt::{Argument, Swizzle, TensorMap};

/// The bits of an address that the first outer axis of a map supplies, above the 4 that alignment clears.
pub const OFFSET_BITS: u32 = 30;

/// How the host builds a tensor map.
#[derive(Clone, Debug, PartialEq)]
pub struct MapRecipe {
    /// The pointer argument that addresses count from, once its low 4 bits are cleared.
    pub base: usize,
    pub element_bytes: u32,
    /// The contiguous axis, then the rows if there is a row stride.
    pub extents: Vec<HostExpr>,
    pub row_stride: Option<HostExpr>,
    pub box_size: [u32; 2],
    pub swizzle: Swizzle,
}

impl MapRecipe {
    fn build(&self, launch: &dyn Launch) -> TensorMap {
        let axes = self.extents.len();
        let mut map = TensorMap {
            base: launch.argument(self.base) & !15,
            element_bytes: self.element_bytes,
            rank: axes + 2,
            extents: [1 << OFFSET_BITS; 5],
            strides: [0; 5],
            box_size: [1; 5],
            swizzle: self.swizzle,
        };
        for (axis, extent) in self.extents.iter().enumerate() {
            (map.extents[axis], map.box_size[axis]) = (extent.evaluate(launch) as u64, self.box_size[axis]);
        }
        map.strides[1] = self.row_stride.as_ref().map_or(0, |stride| stride.evaluate(launch) as u64);
        map.strides[axes..axes + 2].copy_from_slice(&[16, 16 << OFFSET_BITS]);
        map
    }
}

/// How blocks that stay walk the user's grid.
#[derive(Clone, Debug, PartialEq)]
pub struct Persistence {
    /// The axes that may be longer than 1, fastest first.
    pub axes: Vec<u8>,
    /// The first axis is walked from both ends, and a block takes a long program together with a short one.
    pub folds: bool,
}

#[derive(Clone, Debug)]
pub struct LaunchRecipe {
    pub arguments: usize,
    pub maps: Vec<MapRecipe>,
    pub persistence: Option<Persistence>,
    /// The blocks that the chip holds at once.
    pub slots: u32,
    /// The blocks that split one program.
    pub blocks_each: u32,
}

impl LaunchRecipe {
    pub fn grid(&self, launch: &dyn Launch) -> [u32; 3] {
        let grid = launch.grid();
        let Some(persistence) = &self.persistence else {
            return [grid[0].saturating_mul(self.blocks_each), grid[1], grid[2]];
        };
        let programs: u32 = grid.iter().product();
        let units = if persistence.folds && programs > self.slots { programs.div_ceil(2) } else { programs };
        [units.min(self.slots), 1, 1]
    }

    pub fn arguments<'a>(&'a self, launch: &'a dyn Launch) -> impl Iterator<Item = Argument> + 'a {
        let own = (0..self.arguments).map(|index| Argument::Bits(launch.argument(index)));
        let maps = self.maps.iter().map(|map| Argument::TensorMap(map.build(launch)));
        let grid = self.persistence.iter().flat_map(|_| launch.grid()).map(|size| Argument::Bits(size.into()));
        own.chain(maps).chain(grid)
    }
}
