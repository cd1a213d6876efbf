//! The state of a running cluster, and the order in which its warps take turns.

use std::collections::BTreeMap;

use super::barrier::{Barrier, ClusterBarrier};
use super::fault::{Outcome, Problem};
use super::mbarrier::Mbarrier;
use super::memory::{Global, Shared};
use super::order::{Agent, AgentId, Agents, Clock, Event, Past};
use super::program::Step;
use super::registers::Registers;
use super::shadow::{Accessor, Kind};
use super::warpgroup::{Collective, Ownership, starting_registers};
use super::{Config, Fault, FaultKind};
use crate::{Argument, Kernel, Op};

#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub kernel: &'a Kernel,
    pub steps: &'a [Step<'a>],
    pub grid: [u32; 3],
    pub arguments: &'a [Argument],
}

/// A warp that waits stays at its instruction, until the warp that frees it calls [`Warp::resume`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Running,
    AtBarrier(usize),
    AtClusterBarrier,
    /// With its offset in shared memory.
    AtMbarrier(u32),
    /// With the count that it is to have.
    AwaitingRegisters(u32),
    Exited,
}

pub struct Warp<'a> {
    pub agent: AgentId,
    /// Of its block, in the cluster.
    pub rank: usize,
    /// In its block.
    pub number: usize,
    pub step: usize,
    pub state: State,
    pub past: Past,
    pub registers: Registers<'a>,
    /// How many registers each of its threads has on the chip.
    pub register_count: u32,
    pub ownership: Ownership,
    /// How many of its warpgroup's collective instructions it has executed.
    pub collectives: usize,
}

impl Warp<'_> {
    /// Its current instruction.
    pub fn now(&self) -> Event {
        Event { agent: self.agent, tick: self.past.ordered.get(self.agent), step: self.step as u32 }
    }

    /// Sets what it does next apart from what others have been told of.
    pub fn tick(&mut self) {
        self.past.ordered.advance(self.agent, self.now().tick + 1);
    }

    pub fn accessor(&self, kind: Kind) -> Accessor<'_> {
        Accessor { event: self.now(), past: &self.past, kind }
    }

    pub fn resume(&mut self) {
        self.state = State::Running;
        self.step += 1;
    }
}

pub struct Block {
    pub id: [u32; 3],
    pub shared: Shared,
    pub barriers: [Barrier; 16],
    /// By offset in shared memory.
    pub mbarriers: BTreeMap<u32, Mbarrier>,
    /// The last use of its shared memory by each agent but its own warps. It must outlive them all.
    pub visitors: BTreeMap<AgentId, Event>,
    /// For each warpgroup, as far as its foremost warp has come.
    pub collectives: Vec<Vec<Collective>>,
    /// The registers given up, for each thread, in each quarter of the multiprocessor.
    pub spare_registers: [u32; 4],
    pub exited: bool,
}

pub struct Machine<'a> {
    pub launch: Launch<'a>,
    pub global: Global<'a>,
    pub blocks: Vec<Block>,
    /// Of all blocks, in order.
    pub warps: Vec<Warp<'a>>,
    pub agents: Agents,
    pub cluster_barrier: ClusterBarrier,
    pub has_wgmma: bool,
    step_limit: u64,
    random: u64,
}

impl<'a> Machine<'a> {
    pub fn new(launch: Launch<'a>, global: Global<'a>, config: &Config) -> Self {
        Self {
            launch,
            global,
            blocks: Vec::new(),
            warps: Vec::new(),
            agents: Agents::default(),
            cluster_barrier: ClusterBarrier::default(),
            has_wgmma: launch.steps.iter().filter_map(Step::inst).any(|inst| matches!(inst.op, Op::Wgmma(_))),
            step_limit: config.step_limit,
            random: config.seed,
        }
    }

    pub fn warps_per_block(&self) -> usize {
        (self.launch.kernel.threads / self.launch.kernel.architecture.lanes()) as usize
    }

    pub fn start_cluster(&mut self, [x, y, z]: [u32; 3]) {
        let (kernel, per_block) = (self.launch.kernel, self.warps_per_block());
        self.global.forget_accesses();
        self.agents = Agents::default();
        self.blocks.clear();
        self.warps.clear();
        for rank in 0..kernel.cluster as usize {
            self.blocks.push(Block {
                id: [x + rank as u32, y, z],
                shared: Shared::new(rank, kernel.shared_bytes as usize),
                barriers: Default::default(),
                mbarriers: BTreeMap::new(),
                visitors: BTreeMap::new(),
                collectives: vec![Vec::new(); per_block.div_ceil(4)],
                spare_registers: [0; 4],
                exited: false,
            });
            for number in 0..per_block {
                let mut warp = Warp {
                    agent: self.agents.id(Agent::Warp(self.warps.len())),
                    rank,
                    number,
                    step: 0,
                    state: State::Running,
                    past: Past::default(),
                    registers: Registers::new(&kernel.registers, kernel.architecture.lanes() as usize),
                    register_count: starting_registers(kernel),
                    ownership: Ownership::new(if self.has_wgmma { kernel.registers.len() } else { 0 }),
                    collectives: 0,
                };
                warp.tick();
                self.warps.push(warp);
            }
        }
    }

    /// SplitMix64, reduced to `0..bound`.
    fn random_below(&mut self, bound: usize) -> usize {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % bound as u64) as usize
    }

    pub fn run_cluster(&mut self, first_block: [u32; 3]) -> Result<(), Fault> {
        self.start_cluster(first_block);
        let (mut steps, mut ready) = (0, Vec::new());
        loop {
            ready.clear();
            ready.extend((0..self.warps.len()).filter(|&index| self.warps[index].state == State::Running));
            if ready.is_empty() {
                return self.check_all_exited();
            }
            // Short turns interleave finely, and long ones let a warp get far ahead.
            let (index, turn) = (ready[self.random_below(ready.len())], 1 << self.random_below(12));
            for _ in 0..turn {
                steps += 1;
                let outcome = self.check_step_limit(steps).and_then(|()| self.step(index));
                outcome.map_err(|problem| self.fault(self.warps[index].now(), problem))?;
                if self.warps[index].state != State::Running {
                    break;
                }
            }
        }
    }

    fn check_step_limit(&self, steps: u64) -> Outcome {
        let limit = self.step_limit;
        ensure!(steps <= limit, StepLimit, "still running after {limit} instructions; it may wait for a later block");
        Ok(())
    }

    pub fn exit(&mut self, index: usize) -> Outcome {
        self.warps[index].state = State::Exited;
        self.open_cluster_barrier_if_full();
        let rank = self.warps[index].rank;
        let warps = self.warps.iter().filter(|warp| warp.rank == rank);
        if warps.clone().any(|warp| warp.state != State::Exited) {
            return Ok(());
        }
        self.blocks[rank].exited = true;
        let mut finished = Clock::default();
        warps.for_each(|warp| finished.join(&warp.past.ordered));
        if let Some(&visitor) = self.blocks[rank].visitors.values().find(|&&event| !finished.contains(event)) {
            let message = "the block exits without having waited for a use of its shared memory";
            return Err(Problem::against(visitor, FaultKind::EarlyExit, message));
        }
        self.check_warpgroups_finished(rank)
    }

    fn check_all_exited(&self) -> Result<(), Fault> {
        let stuck = self.warps.iter().filter(|warp| warp.state != State::Exited);
        let starved = stuck.clone().find(|warp| matches!(warp.state, State::AwaitingRegisters(_)));
        let Some(first) = starved.or(stuck.clone().next()) else { return Ok(()) };
        let mut message = "deadlock".to_owned();
        for warp in stuck {
            message += &format!("\n  {}\n    waits for {}", self.describe(warp.now()), self.awaited(warp));
        }
        let kind = if starved.is_some() { FaultKind::RegisterBudget } else { FaultKind::Deadlock };
        Err(self.fault(first.now(), Problem::new(kind, message)))
    }

    fn awaited(&self, warp: &Warp) -> String {
        let block = &self.blocks[warp.rank];
        match warp.state {
            State::AtBarrier(id) => format!("barrier {id}, {}", block.barriers[id]),
            State::AtMbarrier(offset) => format!("the mbarrier at offset {offset}, {}", block.mbarriers[&offset]),
            State::AwaitingRegisters(count) => {
                let (has, spare) = (warp.register_count, block.spare_registers[warp.number % 4]);
                format!("{count} registers a thread; it has {has}, and {spare} are spare")
            }
            State::AtClusterBarrier => "the rest of the cluster".to_owned(),
            State::Running | State::Exited => "nothing".to_owned(),
        }
    }
}
