//! Tells `sample.py` what each row of logits is for, and reads its answers.

use smalti_kernels::{DType, Tensor};
use smalti_runtime::{Stream, Target};

use crate::exchange::Exchange;
use crate::kernels::{Kernels, Passes};
use crate::scheduler::Chunk;
use crate::sequence::Outcome;
use crate::{Result, Sampling, Score, Token};

/// The words of a row's settings, and of a change to a logit.
const SETTING: usize = 12;
const CHANGE: usize = 4;
/// A lower temperature counts as 0, since dividing by it could overflow.
const COLDEST: f32 = 1e-5;

pub struct Sampler {
    /// The settings of each row, and then the changes.
    orders: Exchange,
    /// For each row: the token, the greatest logit, the token's logarithm, and then the likeliest with theirs.
    results: Exchange,
    width: usize,
    /// For each row that is scored, how many tokens are listed.
    listed: Vec<Option<usize>>,
    changes: usize,
    draws: bool,
}

fn word(real: f32) -> i32 {
    real.to_bits() as i32
}

fn real(word: i32) -> f32 {
    f32::from_bits(word as u32)
}

impl Sampler {
    pub fn new(target: Target) -> Result<Self> {
        let (orders, results) = (Exchange::new(target, 1 << 14)?, Exchange::new(target, 1 << 14)?);
        Ok(Self { orders, results, width: 4, listed: Vec::new(), changes: 0, draws: false })
    }

    /// Nothing may be under way on the device.
    pub fn fill(&mut self, chunks: &[Chunk], vocabulary: usize) -> Result<()> {
        let (mut settings, mut changes) = (Vec::new(), Vec::new());
        (self.listed, self.draws) = (Vec::new(), false);
        for (sequence, position) in chunks.iter().flat_map(|it| it.wanted.clone().map(|at| (it.sequence, at))) {
            let (request, given) = (&sequence.request, sequence.tokens.get(position + 1));
            let Sampling { temperature, top_k, top_p, min_p, seed, .. } = request.sampling;
            let listed = request.logprobs.or(given.map(|_| 0)).map(|count| count.min(vocabulary));
            let draws = given.is_none() && temperature >= COLDEST;
            if given.is_none() {
                let row = self.listed.len() as i32;
                let each = sequence.penalties.changes();
                changes.extend(
                    each.flat_map(|(token, [divisor, addend])| [row, token as i32, word(divisor), word(addend)]),
                );
            }
            let setting: [i32; SETTING] = [
                word(if draws { temperature } else { 0.0 }),
                word(if (1..vocabulary).contains(&(top_k as usize)) { top_k as f32 } else { -1.0 }),
                word(if top_p < 1.0 { top_p } else { -1.0 }),
                word(min_p.ln()),
                seed as i32,
                (seed >> 32) as i32,
                position as i32,
                given.map_or(-1, |&token| token as i32),
                listed.map_or(-1, |count| count as i32),
                0,
                0,
                0,
            ];
            settings.extend(setting);
            self.draws |= draws;
            self.listed.push(listed);
        }
        self.changes = changes.len() / CHANGE;
        self.width = (3 + 2 * self.listed.iter().flatten().max().unwrap_or(&0)).next_multiple_of(4);
        settings.extend(changes);
        self.orders.reserve(settings.len())?;
        self.orders.words()[..settings.len()].copy_from_slice(&settings);
        self.results.reserve(self.listed.len() * self.width)
    }

    /// Puts the copies and the kernels in the stream.
    ///
    /// # Safety
    /// The stream is that of the kernels, and is waited for before the sampler is used again.
    pub unsafe fn launch(&self, kernels: &Kernels, logits: &Tensor, stream: Stream) -> Result<()> {
        let rows = self.listed.len();
        let changes = self.orders.tensor(rows * SETTING, DType::INT32, &[self.changes as u64, CHANGE as u64]);
        let passes = Passes { changes, draws: self.draws, scores: self.listed.iter().any(Option::is_some) };
        // SAFETY: the caller's promise.
        unsafe {
            if passes.draws || passes.scores || self.changes > 0 {
                self.orders.send(rows * SETTING + self.changes * CHANGE, stream)?;
            }
            self.enqueue(kernels, &logits.narrowed(0, 0, rows as u64), &passes)?;
            self.results.fetch(rows * self.width, stream)
        }
    }

    /// Records each kernel that it may need.
    pub fn rehearse(&self, kernels: &Kernels, logits: &Tensor) -> Result<()> {
        let changes = self.orders.tensor(SETTING, DType::INT32, &[1, CHANGE as u64]);
        self.enqueue(kernels, &logits.narrowed(0, 0, 1), &Passes { changes, draws: true, scores: true })
    }

    fn enqueue(&self, kernels: &Kernels, logits: &Tensor, passes: &Passes) -> Result<()> {
        let rows =
            |exchange: &Exchange, width: usize| exchange.tensor(0, DType::INT32, &[logits.shape()[0], width as u64]);
        kernels.sample(logits, &rows(&self.orders, SETTING), passes, &rows(&self.results, self.width))
    }

    pub fn outcomes(&mut self) -> Vec<Outcome> {
        let outcome = |(row, listed): (&[i32], &Option<usize>)| {
            let top = |count| row[3..].chunks(2).take(count).map(|pair| (pair[0] as Token, real(pair[1]))).collect();
            let score = listed.map(|count| Score { logprob: real(row[2]), top: top(count) });
            Outcome { token: row[0].try_into().ok(), score }
        };
        self.results.words().chunks(self.width).zip(&self.listed).map(outcome).collect()
    }
}
