//! The sixteen named barriers of a block, and the barrier of a cluster.

use std::fmt;
use std::mem::take;

use super::FaultKind;
use super::fault::{Outcome, Problem};
use super::machine::{Machine, State};
use super::order::{Event, Past};
use super::registers::{LANES, Mask};
use crate::{Inst, Op};

#[derive(Default)]
pub struct Barrier {
    threads: usize,
    arrived: usize,
    arrivals: Vec<Event>,
    past: Past,
    is_vetoed: bool,
    /// The arrivals that opened it last time.
    previous: Vec<Event>,
}

impl fmt::Display for Barrier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "where {} of {} threads have arrived", self.arrived, self.threads)
    }
}

#[derive(Default)]
pub struct ClusterBarrier(Past);

impl Machine<'_> {
    pub(super) fn arrive_at_barrier(&mut self, index: usize, inst: &Inst) -> Outcome {
        let warp = &mut self.warps[index];
        let id = warp.registers.uniform(inst.inputs[0], Mask::ALL, "a barrier's number")? as usize;
        let threads = warp.registers.uniform(inst.inputs[1], Mask::ALL, "a barrier's thread count")? as usize;
        ensure!(id < 16, Barrier, "there is no barrier {id}");
        ensure!(threads > 0 && threads.is_multiple_of(LANES), Barrier, "{threads} threads are not whole warps");
        let (rank, barrier) = (warp.rank, &mut self.blocks[warp.rank].barriers[id]);
        let clash = |other, message| Err(Problem::against(other, FaultKind::Barrier, message));
        if let Some(&other) = barrier.arrivals.first().filter(|_| barrier.threads != threads) {
            return clash(other, format!("barrier {id} is counting {} threads, not {threads}", barrier.threads));
        }
        if let Some(&other) = barrier.arrivals.iter().find(|other| other.agent == warp.agent) {
            return clash(other, format!("the warp arrives at barrier {id} again before it has opened"));
        }
        if let Some(&other) = barrier.previous.iter().find(|&&other| !warp.past.ordered.contains(other)) {
            return clash(other, format!("this arrival at barrier {id} could overtake one of its previous round"));
        }
        barrier.threads = threads;
        barrier.arrivals.push(warp.now());
        barrier.arrived += warp.registers.parts * LANES;
        barrier.past.join(&warp.past);
        warp.tick();
        barrier.is_vetoed |= inst.op == Op::BarrierVote && warp.registers.read(inst.inputs[2]).contains(&0);
        if inst.op != Op::BarrierArrive {
            warp.state = State::AtBarrier(id);
        }
        if barrier.arrived == threads {
            barrier.arrived = 0;
            barrier.previous = take(&mut barrier.arrivals);
            let (past, is_vetoed) = (take(&mut barrier.past), take(&mut barrier.is_vetoed));
            for warp in self.warps.iter_mut().filter(|warp| (warp.rank, warp.state) == (rank, State::AtBarrier(id))) {
                if let Some(&all) = self.launch.steps[warp.step].inst().and_then(|inst| inst.outputs.first()) {
                    warp.registers.get_mut(all).fill((!is_vetoed).into());
                }
                warp.past.join(&past);
                warp.resume();
            }
        }
        Ok(())
    }

    pub(super) fn arrive_at_cluster_barrier(&mut self, index: usize) {
        let warp = &mut self.warps[index];
        self.cluster_barrier.0.join(&warp.past);
        warp.tick();
        warp.state = State::AtClusterBarrier;
        self.open_cluster_barrier_if_full();
    }

    pub(super) fn open_cluster_barrier_if_full(&mut self) {
        if self.warps.iter().all(|warp| matches!(warp.state, State::AtClusterBarrier | State::Exited)) {
            let past = take(&mut self.cluster_barrier.0);
            for warp in self.warps.iter_mut().filter(|warp| warp.state == State::AtClusterBarrier) {
                warp.past.join(&past);
                warp.resume();
            }
        }
    }
}
