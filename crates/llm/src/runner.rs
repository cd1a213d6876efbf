//! One replica's memory on its device, and the launching of its steps.

use std::cell::RefCell;

use rustc_hash::FxHashMap;
use smalti_kernels::ops::{Planned, Queue, Recorded, Sequence, Workspace};
use smalti_kernels::{DType, Tensor};
use smalti_runtime::{Buffer, Event, OwnStream, Target};

use crate::arena::Arena;
use crate::forward::{Network, forward};
use crate::inputs::{Inputs, Shape};
use crate::kernels::{self, Kernels, Tuning};
use crate::plan::{Plan, Sizes};
use crate::sampler::Sampler;
use crate::scheduler::Chunk;
use crate::scratch::Scratch;
use crate::sequence::Outcome;
use crate::{PAGE_TOKENS, Result, load};

/// On a CPU, a step of more rows takes far longer than working out its launches again.
const KEPT_ON_HOST: u64 = 8;

pub struct Runner {
    /// It gives no memory here. It is dropped first, which waits for the device.
    workspace: Workspace,
    pub sizes: Sizes,
    tuning: Tuning,
    network: Network,
    inputs: Inputs,
    sampler: Sampler,
    /// The steps of single tokens, by their rows.
    replays: FxHashMap<u64, Sequence>,
    /// Whether the kernels have been compiled.
    is_warm: bool,
    stream: OwnStream,
    finished: Event,
    _memory: [Buffer; 4],
}

impl Runner {
    pub fn load(plan: &Plan, sizes: Sizes, progress: &mut dyn FnMut(u64)) -> Result<Self> {
        let (config, target) = (plan.config().clone(), sizes.target);
        let allocate = |bytes: u64| Buffer::allocate(target, bytes as usize);
        let frequencies = Vec::from_iter(config.rope.frequencies.iter().flat_map(|it| it.to_le_bytes()));
        let memory = [
            allocate(plan.weight_bytes())?,
            allocate(sizes.scratch_bytes)?,
            allocate(sizes.pages * sizes.page_bytes(&config))?,
            Buffer::from_bytes(target, &frequencies)?,
        ];
        let [weights, scratch, cache, frequencies] = memory.each_ref().map(|buffer| buffer.addresses().start);
        let (weights, transfers) = plan.weights_at(weights)?;
        // SAFETY: the places lie in the first buffer, which was sized by the same layout.
        unsafe { load::load(target, &transfers, progress)? };
        let inputs = Inputs::new(&sizes, plan.max_length())?;
        let cache_shape = [config.layers.len() as u64, 2, sizes.pages, config.key_heads, PAGE_TOKENS, config.depth];
        let network = Network {
            scratch: Scratch::lay_out(&config, &weights, &sizes, &mut Arena::at(scratch))?,
            cache: Tensor::contiguous(cache, sizes.cache, &cache_shape),
            frequencies: Tensor::contiguous(frequencies, DType::FP32, &[config.depth / 2]),
            inputs: inputs.tensors(),
            config,
            weights,
        };
        Ok(Self {
            workspace: Workspace::new(target),
            sizes,
            tuning: Tuning::new(&sizes)?,
            network,
            inputs,
            sampler: Sampler::new(target)?,
            replays: FxHashMap::default(),
            is_warm: false,
            stream: OwnStream::new(target)?,
            finished: Event::new(target)?,
            _memory: memory,
        })
    }

    /// The rows of the kept step that serves so many single tokens. A GPU's spare rows cost little, and its graphs much.
    fn replayed_rows(&self, rows: u64) -> Option<u64> {
        if self.tuning.is_cpu() {
            return (rows <= KEPT_ON_HOST).then_some(rows);
        }
        let rounded = if rows <= 16 {
            rows.next_power_of_two()
        } else {
            rows.next_multiple_of(rows.next_power_of_two().max(64) / 4)
        };
        Some(rounded.min(self.sizes.max_batch))
    }

    /// Launches into the runner's stream.
    ///
    /// # Safety
    /// As for [`Queue::new`].
    unsafe fn kernels(&self) -> Kernels<'_> {
        // SAFETY: the stream is the target's, and the rest is the caller's promise.
        Kernels::new(unsafe { Queue::new(self.sizes.target, self.stream.stream(), &self.workspace) }, self.tuning)
    }

    fn record(&self, work: impl FnOnce(&Kernels) -> Result<()>) -> Result<Vec<Planned>> {
        let planned = RefCell::default();
        work(&Kernels::new(Queue::recording(self.sizes.target, &self.workspace, &planned), self.tuning))?;
        Ok(planned.into_inner())
    }

    fn compile(&self, planned: &[Planned]) -> Result<Vec<Recorded>> {
        Planned::compile_all(planned, self.sizes.target, &mut |_, _| true);
        Ok(planned.iter().map(|launch| launch.compile(self.sizes.target)).collect::<Result<_, _>>()?)
    }

    fn launches(&self, shape: Shape) -> Result<Vec<Recorded>> {
        self.compile(&self.record(|kernels| forward(kernels, &self.network, shape))?)
    }

    fn replay(&mut self, rows: u64) -> Result<&mut Sequence> {
        if !self.replays.contains_key(&rows) {
            let sequence = Sequence::new(self.sizes.target, self.launches(Shape::decoding(rows))?)?;
            self.replays.insert(rows, sequence);
        }
        Ok(self.replays.get_mut(&rows).expect("it was just made"))
    }

    pub fn warm_up(&mut self) -> Result<()> {
        let Sizes { max_batch, step_tokens, logit_rows, .. } = self.sizes;
        let mut kept = Vec::from_iter((1..=max_batch).filter_map(|rows| self.replayed_rows(rows)));
        kept.dedup();
        // Tiles change with the rows far more seldom than this.
        let next = |&rows: &u64| (rows < step_tokens).then(|| (rows + (rows / 4).clamp(1, 128)).min(step_tokens));
        let run_length = kernels::run_length(&self.tuning, &self.network.config);
        let mixed = std::iter::successors(Some(1), next).map(|rows| {
            let singles = (rows - 1).min(max_batch);
            Shape { rows, singles, runs: (rows - singles).div_ceil(run_length), picks: rows.min(logit_rows) }
        });
        let shapes = Vec::from_iter(kept.iter().map(|&rows| Shape::decoding(rows)).chain(mixed));
        // A few at a time give all cores work, and take little memory.
        for shapes in shapes.chunks(8) {
            self.compile(&self.record(|kernels| {
                self.sampler.rehearse(kernels, &self.network.scratch.logits)?;
                shapes.iter().try_for_each(|&shape| forward(kernels, &self.network, shape))
            })?)?;
        }
        self.is_warm = true;
        kept.into_iter().try_for_each(|rows| self.replay(rows).map(drop))
    }

    /// Gives an outcome for each wanted position. `meanwhile` is called at once, or on a GPU when that is busy.
    pub fn step(&mut self, chunks: &[Chunk], meanwhile: impl FnOnce()) -> Result<Vec<Outcome>> {
        let tokens: usize = chunks.iter().map(|chunk| chunk.positions.len()).sum();
        let replayed = self.replayed_rows(tokens as u64).filter(|_| tokens == chunks.len());
        if !matches!(self.sizes.target, Target::Cuda(_))
            || !replayed.is_some_and(|rows| self.replays.contains_key(&rows))
        {
            meanwhile();
            self.launch(chunks, replayed)?;
        } else {
            let launched = self.launch(chunks, replayed);
            meanwhile();
            launched?;
        }
        self.finished.wait()?;
        Ok(self.sampler.outcomes())
    }

    fn launch(&mut self, chunks: &[Chunk], replayed: Option<u64>) -> Result<()> {
        let (config, stream) = (&self.network.config, self.stream.stream());
        let run_length = kernels::run_length(&self.tuning, config) as usize;
        let shape = self.inputs.fill(chunks, run_length, replayed.unwrap_or(0) as usize);
        self.sampler.fill(chunks, config.vocabulary as usize)?;
        // SAFETY: all arrays are this runner's, and the scheduler's tokens and pages are within them. `step` waits for
        // the stream, and after a failure the runner is only dropped, which waits too.
        unsafe {
            self.inputs.send(stream)?;
            match replayed {
                Some(rows) => self.replay(rows)?.launch(stream, false)?,
                // The device starts on the first layer while the others are worked out.
                None if self.is_warm => forward(&self.kernels(), &self.network, shape)?,
                None => self.launches(shape)?.iter().try_for_each(|it| it.variant.run(&it.call, stream))?,
            }
            self.sampler.launch(&self.kernels(), &self.network.scratch.logits, stream)?;
            Ok(self.finished.record(stream)?)
        }
    }
}
