//! The rules that bind the four warps of a warpgroup: what they must execute alike, which registers their WGMMAs
//! own, and how many registers they may have.

use super::FaultKind;
use super::fault::{Outcome, Problem};
use super::machine::{Machine, State};
use super::order::{Agent, Event};
use crate::{Inst, Kernel, Operand, Reg};

/// An instruction that a whole warpgroup executes, with the operands that must agree.
#[derive(Clone, Copy)]
pub struct Collective {
    event: Event,
    operands: [u64; 3],
}

/// How a warp's registers stand with its WGMMAs.
pub struct Ownership {
    /// How many `WgmmaFence`s the warp has executed.
    fences: u32,
    registers: Vec<Standing>,
}

#[derive(Clone, Copy, Default)]
struct Standing {
    /// The value of `fences` at the last ordinary write, and at the last ordinary access of any kind.
    written: u32,
    accessed: u32,
    /// The last WGMMA that used it.
    owner: Option<Event>,
    accumulates: bool,
}

impl Ownership {
    pub fn new(registers: usize) -> Self {
        Self { fences: 0, registers: vec![Standing::default(); registers] }
    }
}

fn input_registers(inputs: &[Operand]) -> impl Iterator<Item = Reg> {
    inputs.iter().filter_map(|&input| if let Operand::Reg(reg) = input { Some(reg) } else { None })
}

/// The most that the launch bounds allow, which is what the assembler gives a kernel that uses `setmaxnreg`.
pub fn starting_registers(kernel: &Kernel) -> u32 {
    const PER_LANE_OF_A_QUARTER: u32 = 512;
    let warps_in_quarter = (kernel.resident_blocks.unwrap_or(1) * kernel.threads).div_ceil(128);
    (PER_LANE_OF_A_QUARTER / warps_in_quarter / 8 * 8).min(256)
}

fn in_flight(kernel: &Kernel, reg: Reg, owner: Event) -> Problem {
    let message = format!("{} is used while a WGMMA that owns it is in flight", kernel.show_reg(reg));
    Problem::against(owner, FaultKind::RegisterInFlight, message)
}

impl Machine<'_> {
    pub(super) fn join_collective(&mut self, index: usize, operands: [u64; 3]) -> Outcome {
        let (per_block, warp) = (self.warps_per_block(), &mut self.warps[index]);
        ensure!(warp.number | 3 < per_block, Divergence, "this needs a warpgroup of four warps");
        let (log, event) = (&mut self.blocks[warp.rank].collectives[warp.number / 4], warp.now());
        match log.get(warp.collectives) {
            None => log.push(Collective { event, operands }),
            Some(first) if (first.event.step, first.operands) == (event.step, operands) => {}
            Some(first) => {
                let message = "the warps of a warpgroup differ in this instruction or its operands";
                return Err(Problem::against(first.event, FaultKind::Divergence, message));
            }
        }
        warp.collectives += 1;
        Ok(())
    }

    pub(super) fn check_warpgroups_finished(&self, rank: usize) -> Outcome {
        let mut warps = self.warps.iter().filter(|warp| warp.rank == rank);
        match warps.find_map(|warp| self.blocks[rank].collectives[warp.number / 4].get(warp.collectives)) {
            Some(missed) => {
                Err(Problem::against(missed.event, FaultKind::Divergence, "only part of a warpgroup executed this"))
            }
            None => Ok(()),
        }
    }

    /// Notes the registers of an instruction that is no WGMMA.
    pub(super) fn use_registers(&mut self, index: usize, inst: &Inst) -> Outcome {
        let warp = &mut self.warps[index];
        let Ownership { fences, registers } = &mut warp.ownership;
        for reg in input_registers(&inst.inputs).chain(inst.outputs.iter().copied()) {
            let standing = &mut registers[reg.0 as usize];
            if let Some(owner) = standing.owner.filter(|&owner| !warp.past.ordered.contains(owner)) {
                return Err(in_flight(self.launch.kernel, reg, owner));
            }
            standing.accessed = *fences;
        }
        inst.outputs.iter().for_each(|reg| registers[reg.0 as usize].written = *fences);
        Ok(())
    }

    /// Hands its accumulators and its fragment of A to the WGMMA `event`.
    pub(super) fn lend_registers(&mut self, index: usize, event: Event, inst: &Inst, fragment: &[Operand]) -> Outcome {
        let (warp, launch) = (&mut self.warps[index], self.launch);
        let Ownership { fences, registers } = &mut warp.ownership;
        // The last owner that was found to have just the same accumulators.
        let mut chained = None;
        let accumulators = inst.outputs.iter().map(|&reg| (reg, true));
        for (reg, accumulates) in accumulators.chain(input_registers(fragment).map(|reg| (reg, false))) {
            let standing = &mut registers[reg.0 as usize];
            let fenced = *fences > if accumulates { standing.accessed } else { standing.written };
            let name = launch.kernel.show_reg(reg);
            ensure!(fenced, MissingWgmmaFence, "no WGMMA fence lies between this WGMMA and the last use of {name}");
            if let Some(owner) = standing.owner.filter(|&owner| !warp.past.ordered.contains(owner)) {
                let same_outputs =
                    || launch.steps[owner.step as usize].inst().is_some_and(|it| it.outputs == inst.outputs);
                match (standing.accumulates, accumulates) {
                    (false, false) => {}
                    (true, true) if chained == Some(owner) || same_outputs() => chained = Some(owner),
                    _ => return Err(in_flight(launch.kernel, reg, owner)),
                }
            }
            (standing.owner, standing.accumulates) = (Some(event), accumulates);
        }
        Ok(())
    }

    pub(super) fn wgmma_fence(&mut self, index: usize) -> Outcome {
        self.warps[index].ownership.fences += 1;
        self.join_collective(index, [0; 3])
    }

    pub(super) fn commit_wgmmas(&mut self, index: usize) {
        self.commit(Agent::Wgmmas(index));
    }

    pub(super) fn wait_for_wgmmas(&mut self, index: usize, pending: u32) {
        self.wait_for(index, Agent::Wgmmas(index), pending);
    }

    pub(super) fn grow_registers(&mut self, index: usize, count: u32) -> Outcome {
        self.join_collective(index, [0; 3])?;
        let warp = &mut self.warps[index];
        ensure!(
            count >= warp.register_count,
            RegisterBudget,
            "cannot grow from {} to {count} registers",
            warp.register_count
        );
        warp.state = State::AwaitingRegisters(count);
        self.hand_out_registers();
        Ok(())
    }

    pub(super) fn shrink_registers(&mut self, index: usize, count: u32) -> Outcome {
        self.join_collective(index, [0; 3])?;
        let warp = &mut self.warps[index];
        ensure!(
            count <= warp.register_count,
            RegisterBudget,
            "cannot shrink from {} to {count} registers",
            warp.register_count
        );
        self.blocks[warp.rank].spare_registers[warp.number % 4] += warp.register_count - count;
        warp.register_count = count;
        self.hand_out_registers();
        Ok(())
    }

    fn hand_out_registers(&mut self) {
        for warp in &mut self.warps {
            let spare = &mut self.blocks[warp.rank].spare_registers[warp.number % 4];
            if let State::AwaitingRegisters(count) = warp.state
                && let Some(left) = spare.checked_sub(count - warp.register_count)
            {
                (*spare, warp.register_count) = (left, count);
                warp.resume();
            }
        }
    }
}
