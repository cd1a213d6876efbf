//! Describes a step to the kernels, in one array of integers whose parts have fixed places.

use smalti_kernels::{DType, Tensor};
use smalti_runtime::Stream;

use crate::exchange::Exchange;
use crate::pages::PAGE;
use crate::plan::Sizes;
use crate::scheduler::Chunk;
use crate::{PAGE_TOKENS, Result};

/// All that a step's launches depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub rows: u64,
    /// The first so many rows are each a run of their own, for attention.
    pub singles: u64,
    /// Of the other rows.
    pub runs: u64,
    /// The rows that get logits.
    pub picks: u64,
}

impl Shape {
    pub fn decoding(rows: u64) -> Self {
        Self { rows, singles: rows, runs: 0, picks: rows }
    }
}

/// The device's view, with a row for each token of the largest step.
pub struct Tensors {
    pub tokens: Tensor,
    pub positions: Tensor,
    /// Where a token's key and value go: its page times 16, and its place in that.
    pub slots: Tensor,
    pub picks: Tensor,
    /// As `attention.py` has them.
    pub runs: Tensor,
    pub tables: Tensor,
}

pub struct Inputs {
    exchange: Exchange,
    /// The room for each of the parts with a word for each row.
    rows: usize,
    table_words: usize,
    used_words: usize,
}

impl Inputs {
    pub fn new(sizes: &Sizes, max_length: u64) -> Result<Self> {
        let rows = sizes.step_tokens.next_multiple_of(4) as usize;
        let table_words = (sizes.max_batch * max_length.div_ceil(PAGE_TOKENS)) as usize;
        Ok(Self { exchange: Exchange::new(sizes.target, 8 * rows + table_words)?, rows, table_words, used_words: 0 })
    }

    pub fn tensors(&self) -> Tensors {
        let part = |index: usize, shape: &[u64]| self.exchange.tensor(index * self.rows, DType::INT32, shape);
        let [tokens, positions, slots, picks] = [0, 1, 2, 3].map(|index| part(index, &[self.rows as u64]));
        let (runs, tables) = (part(4, &[self.rows as u64, 4]), part(8, &[self.table_words as u64]));
        Tensors { tokens, positions, slots, picks, runs, tables }
    }

    /// The picks are in the order of the chunks. Idle rows fill a step of single tokens up to `least_rows`.
    pub fn fill(&mut self, chunks: &[Chunk], run_length: usize, least_rows: usize) -> Shape {
        let (fixed, tables) = self.exchange.words().split_at_mut(8 * self.rows);
        let (by_row, runs) = fixed.split_at_mut(4 * self.rows);
        let mut parts = by_row.chunks_mut(self.rows);
        let [tokens, positions, slots, picks] = std::array::from_fn(|_| parts.next().expect("there are four"));
        let runs = runs.as_chunks_mut().0;

        let singles = chunks.iter().filter(|chunk| chunk.positions.len() == 1).count();
        // The next row and the next run, for single tokens and for the others.
        let mut next = [(0, 0), (singles, singles)];
        let (mut table, mut pick) = (0, 0);
        for Chunk { sequence, positions: own, wanted } in chunks {
            let (row, run) = &mut next[usize::from(own.len() > 1)];
            for position in own.clone() {
                if (position - own.start).is_multiple_of(run_length) {
                    runs[*run] = [*row, run_length.min(own.end - position), table, position].map(|it| it as i32);
                    *run += 1;
                }
                if wanted.contains(&position) {
                    picks[pick] = *row as i32;
                    pick += 1;
                }
                (tokens[*row], positions[*row]) = (sequence.tokens[position] as i32, position as i32);
                slots[*row] = (sequence.pages[position / PAGE].0 as usize * PAGE + position % PAGE) as i32;
                *row += 1;
            }
            for page in &sequence.pages[..own.end.div_ceil(PAGE)] {
                tables[table] = page.0 as i32;
                table += 1;
            }
        }
        self.used_words = 8 * self.rows + table;
        let (rows, all_runs) = next[1];
        if rows > singles {
            return Shape {
                rows: rows as u64,
                singles: singles as u64,
                runs: (all_runs - singles) as u64,
                picks: pick as u64,
            };
        }
        for row in rows..least_rows {
            (tokens[row], positions[row], slots[row], runs[row]) = (0, 0, -1, [0; 4]);
        }
        picks[pick..least_rows.max(rows)].fill(0);
        Shape::decoding(least_rows.max(rows) as u64)
    }

    /// # Safety
    /// The stream is the target's, and is waited for before the next [`Inputs::fill`].
    pub unsafe fn send(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.exchange.send(self.used_words, stream) }
    }
}
