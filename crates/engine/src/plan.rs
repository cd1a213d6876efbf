//! A net with its memory and its launches.

use std::cell::RefCell;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use smalti_kernels::ops::{Queue, Recorded, Workspace};
use smalti_runtime::{Buffer, Stream, Target};

use crate::arena::{self, Need};
use crate::constants::{Buffers, Constants};
use crate::launch::{Memory, launch};
use crate::net::{Net, Origin, Slot};
use crate::{Array, Error, Result};

/// One kernel of a run, or a few that one operator of the library needs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layer {
    /// Of the last node of the model that it covers.
    pub name: String,
    /// Such as `matmul+bias+gelu`.
    pub kind: String,
    pub shape: Vec<u64>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    pub layers: Vec<Layer>,
    /// For each run at a time: the inputs, the outputs and all that lies between.
    pub arena_bytes: u64,
    pub constant_bytes: u64,
}

/// Is told how many layers of how many are done, and says whether to go on.
pub type Progress<'a> = &'a mut dyn FnMut(usize, usize) -> bool;

pub struct Plan {
    net: Net,
    /// The slots that a run computes, in order.
    steps: Vec<Slot>,
    inputs: Vec<(usize, Slot)>,
    constants: Vec<Slot>,
    /// In the arena, which starts with the steps' flags for faults.
    offsets: FxHashMap<Slot, u64>,
    arena_bytes: u64,
    resident: OnceLock<Buffers>,
    idle: Mutex<Vec<Context>>,
}

/// What one run at a time needs.
struct Context {
    arena: Buffer,
    /// For each step.
    launches: Vec<Vec<Recorded>>,
    _temporaries: Workspace,
}

impl Plan {
    /// Allocates nothing, and compiles nothing.
    pub fn new(net: Net) -> Self {
        let (constants, mut varying): (Vec<Slot>, Vec<Slot>) =
            net.live().into_iter().partition(|&slot| net[slot].is_constant);
        varying.sort_by_key(|&slot| net.step(slot).is_some());
        let input = |&slot: &Slot| if let Origin::Input(index) = net[slot].origin { Some((index, slot)) } else { None };
        let inputs: Vec<_> = varying.iter().filter_map(input).collect();
        let steps = varying[inputs.len()..].to_vec();

        let mut last_use: FxHashMap<Slot, usize> = FxHashMap::default();
        for (time, &slot) in varying.iter().enumerate() {
            last_use.extend(net.step(slot).into_iter().flat_map(|step| step.work.inputs()).map(|input| (input, time)));
        }
        last_use.extend(net.outputs.iter().map(|view| (view.slot, varying.len())));
        let need = |(time, slot): (usize, &Slot)| Need { bytes: net[*slot].bytes(), steps: time..last_use[slot] + 1 };
        let flags = Need { bytes: 4 * steps.len() as u64, steps: 0..usize::MAX };
        let (offsets, arena_bytes) =
            arena::place(&Vec::from_iter([flags].into_iter().chain(varying.iter().enumerate().map(need))));
        let offsets = varying.iter().copied().zip(offsets[1..].iter().copied()).collect();
        Self { net, steps, inputs, constants, offsets, arena_bytes, resident: OnceLock::new(), idle: Mutex::default() }
    }

    pub fn summary(&self) -> Summary {
        let steps = self.steps.iter().filter_map(|&slot| self.net.step(slot));
        Summary {
            layers: steps
                .map(|step| Layer {
                    name: step.name.clone(),
                    kind: step.work.to_string(),
                    shape: step.out.shape.clone(),
                })
                .collect(),
            arena_bytes: self.arena_bytes,
            constant_bytes: self.constants.iter().map(|&slot| self.net[slot].bytes()).sum(),
        }
    }

    /// Computes the constants and compiles the kernels.
    pub fn prepare(&self, target: Target, constants: &Constants, progress: Progress) -> Result<()> {
        let context = self.context(target, constants, progress)?;
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).push(context);
        Ok(())
    }

    fn context(&self, target: Target, constants: &Constants, progress: Progress) -> Result<Context> {
        if let Some(idle) = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop() {
            return Ok(idle);
        }
        let (mut arena, temporaries) = (arena::allocate(target, self.arena_bytes)?, Workspace::new(target));
        arena.write(0, &vec![0; 4 * self.steps.len()])?;
        let resident = match self.resident.get() {
            Some(resident) => resident,
            None => constants.of(&self.net, &self.constants, target).map(|made| self.resident.get_or_init(|| made))?,
        };
        let start = arena.addresses().start;
        let address =
            &|slot| resident.get(&slot).map_or_else(|| start + self.offsets[&slot], |buffer| buffer.addresses().start);
        let record = |(index, step): (usize, &crate::net::Step)| {
            let (launches, memory) =
                (RefCell::default(), Memory { net: &self.net, address, fault: start + 4 * index as u64 });
            launch(step, &memory, &Queue::recording(target, &temporaries, &launches))
                .map_err(|error| error.about(format!("the node {:?}", step.name)))?;
            let goes_on = progress(index + 1, self.steps.len());
            goes_on.then(|| launches.take()).ok_or_else(|| Error::Input("the work was cancelled".into()))
        };
        let launches =
            self.steps.iter().filter_map(|&slot| self.net.step(slot)).enumerate().map(record).collect::<Result<_>>()?;
        Ok(Context { arena, launches, _temporaries: temporaries })
    }

    /// With `times`, it waits for each layer, and appends how long that took.
    pub fn run(
        &self,
        target: Target,
        constants: &Constants,
        inputs: &[Array],
        mut times: Option<&mut Vec<Duration>>,
    ) -> Result<Vec<Array>> {
        let mut context = self.context(target, constants, &mut |_, _| true)?;
        for (index, slot) in &self.inputs {
            context.arena.write(self.offsets[slot] as usize, inputs[*index].bytes())?;
        }
        for launches in &context.launches {
            let began = times.is_some().then(Instant::now);
            for Recorded { variant, call, .. } in launches {
                // SAFETY: the call was recorded for this variant, on this context's memory and the constants.
                unsafe { variant.run(call, Stream::default())? };
            }
            if let (Some(times), Some(began)) = (&mut times, began) {
                target.synchronize()?;
                times.push(began.elapsed());
            }
        }
        let mut flags = vec![0; 4 * self.steps.len()];
        context.arena.read(0, &mut flags)?;
        if let Some(step) = flags.iter().position(|&flag| flag != 0).and_then(|at| self.net.step(self.steps[at / 4])) {
            return Err(Error::Input(format!("an index is out of range, at or before the node {:?}", step.name)));
        }
        let read = |view: &crate::net::View| {
            let mut bytes = vec![0; self.net[view.slot].bytes() as usize];
            match self.resident.get().and_then(|resident| resident.get(&view.slot)) {
                Some(constant) => constant.read(0, &mut bytes)?,
                None => context.arena.read(self.offsets[&view.slot] as usize, &mut bytes)?,
            }
            Array::new(self.net[view.slot].dtype, &view.shape, bytes)
        };
        let outputs = self.net.outputs.iter().map(read).collect();
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).push(context);
        outputs
    }
}
