//! Asynchronous copies: `cp.async`, `st.async`, and the tensor loads and stores of TMA.

use smallvec::SmallVec;

use super::FaultKind;
use super::fault::{Outcome, Problem};
use super::machine::Machine;
use super::memory::{Shared, check_alignment};
use super::order::{Agent, Event};
use super::shadow::{Accessor, CHUNK, Kind};
use crate::{Argument, Inst, Op, Operand, Swizzle, TensorMap};

/// The generic address of the tensor map in a parameter. No buffer can lie there.
pub fn map_address(param: usize) -> u64 {
    0xf000_0000_0000_0000 + 128 * param as u64
}

/// The box of a tensor map at some coordinates, and its place in shared memory.
struct Tile<'a> {
    map: &'a TensorMap,
    origin: SmallVec<[i64; 5]>,
    /// From the start of shared memory.
    offset: u32,
    bytes: usize,
}

/// Sixteen bytes of a tile.
struct Piece {
    offset: u32,
    global: u64,
    /// How many of them lie inside the tensor.
    inside: usize,
}

impl<'a> Tile<'a> {
    fn new(map: &'a TensorMap, origin: SmallVec<[i64; 5]>, shared: &Shared, address: u64) -> Outcome<Self> {
        ensure!(origin.len() == map.rank, Invalid, "{} coordinates for a tensor of rank {}", origin.len(), map.rank);
        check_alignment(address, 128)?;
        let start = origin[0] * i64::from(map.element_bytes);
        ensure!(start % 16 == 0, Misaligned, "the tile starts {start} bytes into a row, which is no multiple of 16");
        let fills_swizzle =
            map.swizzle == Swizzle::None || map.box_size[0] * map.element_bytes == map.swizzle.row_bytes();
        ensure!(fills_swizzle, Invalid, "the layout of a box narrower than its swizzle is not documented");
        let elements: usize = map.box_size[..map.rank].iter().map(|&size| size as usize).product();
        let bytes = elements * map.element_bytes as usize;
        Ok(Self { map, origin, offset: shared.offset(address as u32, bytes)? as u32, bytes })
    }

    fn pieces(&self) -> impl Iterator<Item = Piece> {
        let (map, element_bytes) = (self.map, i64::from(self.map.element_bytes));
        let row_bytes = (map.box_size[0] * map.element_bytes) as usize;
        (0..self.bytes).step_by(CHUNK).map(move |position| {
            let column = self.origin[0] * element_bytes + (position % row_bytes) as i64;
            let mut inside = if column < 0 { 0 } else { (map.extents[0] as i64 * element_bytes - column).clamp(0, 16) };
            let (mut global, mut row) = (map.base.wrapping_add_signed(column), position / row_bytes);
            for axis in 1..map.rank {
                let coordinate = self.origin[axis] + (row % map.box_size[axis] as usize) as i64;
                row /= map.box_size[axis] as usize;
                global = global.wrapping_add((coordinate as u64).wrapping_mul(map.strides[axis]));
                if !(0..map.extents[axis] as i64).contains(&coordinate) {
                    inside = 0;
                }
            }
            // The swizzle acts on the address, whose low ten bits are the offset's.
            Piece { offset: map.swizzle.apply(self.offset + position as u32), global, inside: inside as usize }
        })
    }
}

impl<'a> Machine<'a> {
    /// The event of work that a warp's current instruction hands to `agent`.
    pub(super) fn issue(&mut self, index: usize, agent: Agent) -> Event {
        let agent = self.agents.id(agent);
        self.agents.event(agent, self.warps[index].step)
    }

    /// The same, for work that uses the block's shared memory.
    pub(super) fn issue_on_shared(&mut self, index: usize, agent: Agent) -> Event {
        let event = self.issue(index, agent);
        self.blocks[self.warps[index].rank].visitors.insert(event.agent, event);
        event
    }

    /// Lets a warp know that all but the last `pending` of an agent's finished ticks are over.
    pub(super) fn wait_for(&mut self, index: usize, agent: Agent, pending: u32) {
        if let Some(agent) = self.agents.find(agent) {
            self.warps[index].past.ordered.advance(agent, self.agents.finished(agent).saturating_sub(pending));
        }
    }

    /// Closes an agent's open group. One that has done nothing yet has no need to count empty groups.
    pub(super) fn commit(&mut self, agent: Agent) {
        if let Some(agent) = self.agents.find(agent) {
            self.agents.tick(agent);
        }
    }

    pub(super) fn copy_async(&mut self, index: usize, lane: usize, bytes: usize, inst: &Inst) -> Outcome {
        let (event, warp) = (self.issue_on_shared(index, Agent::Copies(index, lane)), &self.warps[index]);
        let [to, from, source_bytes] = [0, 1, 2].map(|input| warp.registers.lane(inst.inputs[input], lane));
        ensure!(source_bytes <= bytes as u64, Invalid, "a copy of {bytes} bytes cannot read {source_bytes}");
        let (by, mut data) = (|kind| Accessor { event, past: &warp.past, kind }, [0; CHUNK]);
        if source_bytes > 0 {
            check_alignment(from, bytes)?;
            self.global.read(warp.rank, by(Kind::Read), from, &mut data[..source_bytes as usize])?;
        }
        check_alignment(to, bytes)?;
        self.blocks[warp.rank].shared.write(by(Kind::Write), to as u32, &data[..bytes])
    }

    pub(super) fn wait_for_copies(&mut self, index: usize, lane: usize) {
        self.commit(Agent::Copies(index, lane));
        self.wait_for(index, Agent::Copies(index, lane), 0);
    }

    pub(super) fn tensor_map(&self, index: usize, lane: usize, operand: Operand) -> Outcome<&'a TensorMap> {
        let address = self.warps[index].registers.lane(operand, lane);
        match self.launch.arguments.iter().enumerate().find(|&(param, _)| map_address(param) == address) {
            Some((_, Argument::TensorMap(map))) => Ok(map),
            _ => Err(Problem::new(FaultKind::Invalid, format!("there is no tensor map at {address:#x}"))),
        }
    }

    /// The tile of an instruction whose inputs start with its shared address, and end with a map and coordinates.
    fn tile(&self, index: usize, lane: usize, inst: &Inst, map_input: usize) -> Outcome<Tile<'a>> {
        let warp = &self.warps[index];
        let value = |operand| warp.registers.lane(operand, lane);
        let map = self.tensor_map(index, lane, inst.inputs[map_input])?;
        let origin = inst.inputs[map_input + 1..].iter().map(|&operand| i64::from(value(operand) as i32)).collect();
        Tile::new(map, origin, &self.blocks[warp.rank].shared, value(inst.inputs[0]))
    }

    pub(super) fn tensor_load(&mut self, index: usize, lane: usize, inst: &Inst) -> Outcome {
        let (home, registers) = (self.warps[index].rank, &self.warps[index].registers);
        let (targets, map_input) = match inst.op {
            Op::TensorLoadMulticast => (registers.lane(inst.inputs[2], lane), 3),
            _ => (1 << home, 2),
        };
        let ranks = self.blocks.len();
        ensure!(
            targets != 0 && targets >> ranks == 0,
            Invalid,
            "the mask {targets:#b} does not suit a cluster of {ranks}"
        );
        let mbarrier = self.blocks[home].mbarrier_offset(registers.lane(inst.inputs[1], lane))?;
        let tile = self.tile(index, lane, inst, map_input)?;
        for rank in (0..ranks).filter(|rank| targets >> rank & 1 != 0) {
            let (event, shared) = (self.start_load(index, rank, mbarrier)?, &mut self.blocks[rank].shared);
            let by = |kind| Accessor { event, past: &self.warps[index].past, kind };
            for piece in tile.pieces() {
                let mut data = [0; CHUNK];
                if piece.inside > 0 {
                    self.global.read(rank, by(Kind::ProxyRead), piece.global, &mut data[..piece.inside])?;
                }
                shared.write(by(Kind::ProxyWrite), shared.base + piece.offset, &data)?;
            }
            self.finish_load(index, rank, mbarrier, tile.bytes)?;
        }
        Ok(())
    }

    pub(super) fn store_remote(&mut self, index: usize, lane: usize, offset: i32, inst: &Inst) -> Outcome {
        let warp = &self.warps[index];
        let [address, mbarrier, rank] = [0, 1, 2].map(|input| warp.registers.lane(inst.inputs[input], lane));
        let (address, rank, home) =
            (address.wrapping_add_signed(offset.into()), rank as usize, &self.blocks[warp.rank]);
        ensure!(rank < self.blocks.len(), Invalid, "the cluster has no block of rank {rank}");
        check_alignment(address, CHUNK)?;
        let (offset, mbarrier) = (home.shared.offset(address as u32, CHUNK)? as u32, home.mbarrier_offset(mbarrier)?);
        let words = [3, 4, 5, 6].map(|input| (warp.registers.lane(inst.inputs[input], lane) as u32).to_le_bytes());
        let (event, shared) = (self.start_load(index, rank, mbarrier)?, &mut self.blocks[rank].shared);
        let by = Accessor { event, past: &self.warps[index].past, kind: Kind::ProxyWrite };
        shared.write(by, shared.base + offset, words.as_flattened())?;
        self.finish_load(index, rank, mbarrier, CHUNK)
    }

    pub(super) fn tensor_store(&mut self, index: usize, lane: usize, inst: &Inst) -> Outcome {
        let tile = self.tile(index, lane, inst, 1)?;
        ensure!(tile.origin.iter().all(|&at| at >= 0), Invalid, "a tensor store cannot start at {:?}", tile.origin);
        let read = self.issue_on_shared(index, Agent::StoreReads(index, lane));
        let write = self.issue(index, Agent::StoreWrites(index, lane));
        let warp = &self.warps[index];
        let (by, shared) =
            (|event, kind| Accessor { event, past: &warp.past, kind }, &mut self.blocks[warp.rank].shared);
        for piece in tile.pieces().filter(|piece| piece.inside > 0) {
            ensure!(
                piece.inside == CHUNK,
                OutOfBounds,
                "a tensor store writes whole 16-byte chunks, so it would spill {} bytes past the end of a row",
                CHUNK - piece.inside
            );
            let mut data = [0; CHUNK];
            shared.read(by(read, Kind::ProxyRead), shared.base + piece.offset, &mut data)?;
            self.global.write(warp.rank, by(write, Kind::ProxyWrite), piece.global, &data)?;
        }
        Ok(())
    }

    pub(super) fn commit_stores(&mut self, index: usize, lane: usize) {
        self.commit(Agent::StoreReads(index, lane));
        self.commit(Agent::StoreWrites(index, lane));
    }

    pub(super) fn wait_for_stores(&mut self, index: usize, lane: usize, pending: u32, reads_only: bool) {
        self.wait_for(index, Agent::StoreReads(index, lane), pending);
        if !reads_only {
            self.wait_for(index, Agent::StoreWrites(index, lane), pending);
        }
    }
}
