//! Chooses a GEMM's tiles from a model of their cost. Nothing is timed, so one shape always gets the same code.

use std::cell::RefCell;
use std::fmt::{self, Display};

use rustc_hash::FxHashMap;

use crate::BLOCK;

/// The constants that a GEMM is compiled with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    pub(crate) rows: u64,
    pub(crate) columns: u64,
    /// The products of FP8 tiles that are in flight together.
    pub(crate) depth: u64,
    /// 2 if blocks run in pairs, and share the loads of one operand.
    pub(crate) cluster: u64,
    /// The blocks that share a tile, each summing a part of K.
    pub(crate) split: u64,
    /// Whether successive tiles lie below each other, and so share b. Otherwise they share a.
    pub(crate) down_first: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scaling {
    /// bf16 operands.
    None,
    /// FP8 operands with no scales. The product of each step still starts from zero.
    Unit,
    /// b has a scale for each 128 rows.
    Blocks,
    /// b has a scale for each row.
    Rows,
}

/// All that the choice depends on, but for M.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub n: u64,
    /// `None` if it is not a constant of the code.
    pub k: Option<u64>,
    /// The matrices of the masked form; otherwise 1.
    pub batches: u64,
    pub is_masked: bool,
    /// In the contiguous form, the rows that surely have one group.
    pub alignment: Option<u64>,
    pub scaling: Scaling,
    /// Whether TMA can move every tile as it lies, and the output is bf16 with nothing added.
    pub is_regular: bool,
    pub multiprocessors: u64,
    pub may_cluster: bool,
    pub may_split: bool,
}

/// The rows of each matrix.
#[derive(Clone, Copy, Debug)]
pub struct Height {
    pub capacity: u64,
    pub expected: u64,
}

/// The best configurations for these M serve every M, which bounds the compilations for one N and K.
const ANCHORS: [u64; 10] = [16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192];
/// A tile of any of these widths meets at most two blocks of b's scales.
const WIDTHS: [u64; 11] = [16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192];
const TYPICAL_K: u64 = 4096;

// Hopper, in bytes and cycles.
const SHARED_BYTES: u64 = 225 * 1024;
const MOST_STAGES: u64 = 8;
/// For each multiprocessor. A bf16 tile of 128x256 needs this much, and was measured to gain nothing from multicast.
const L2_BYTES: f64 = 48.0;
const MEMORY_BYTES: f64 = 1700.0;
const CLUSTER_BYTES: f64 = 32.0;
const LOAD_LATENCY: f64 = 1500.0;
const PRODUCT_LATENCY: f64 = 130.0;

impl Config {
    /// For targets whose programs are not blocks of a GPU.
    pub(crate) fn for_host(problem: &Problem) -> Self {
        Self {
            rows: 64,
            columns: if problem.n > 64 { 128 } else { 64 },
            depth: 1,
            cluster: 1,
            split: 1,
            down_first: true,
        }
    }

    /// The tiles of one matrix. Those of a cluster come in pairs.
    pub(crate) fn tiles(&self, m: u64, n: u64) -> u64 {
        let (down, across) = (m.div_ceil(self.rows), n.div_ceil(self.columns));
        match self.down_first {
            true => down.next_multiple_of(self.cluster) * across,
            false => down * across.next_multiple_of(self.cluster),
        }
    }

    /// The tiles across a band. The 132 or so that are in work at one time should cover nearly a square.
    pub(crate) fn band(&self) -> u64 {
        let (along, other) = if self.down_first { (self.rows, self.columns) } else { (self.columns, self.rows) };
        if along > other { 8 } else { 16 }
    }

    /// The rows and columns as the tensor cores see them: the operands of a low tile swap sides.
    fn sides(&self) -> (u64, u64) {
        if self.rows < 64 { (self.columns, self.rows) } else { (self.rows, self.columns) }
    }

    /// The programs that the chip runs at once. A cluster lies within a group of 16 or 18 multiprocessors, so larger
    /// ones leave some idle.
    pub(crate) fn slots(&self, problem: &Problem) -> u64 {
        let usable = if self.split > 2 { problem.multiprocessors * 10 / 11 } else { problem.multiprocessors };
        (usable / self.split).max(1)
    }

    /// The slots of each ring, as the compiler will find room for them beside the output or its partial sums.
    fn stages(&self) -> u64 {
        let stage = (self.rows + self.columns + 8) * 128 * self.depth;
        let output = self.rows * self.columns * if self.split > 1 { 4 } else { 2 };
        (SHARED_BYTES.saturating_sub(output) / stage).min(MOST_STAGES)
    }

    fn suits(&self, problem: &Problem) -> bool {
        let Self { rows, columns, depth, cluster, split, down_first } = *self;
        let (tall, wide) = self.sides();
        let is_scaled = problem.scaling != Scaling::None;
        // A thread holds its part of the sum and of each product in flight, and a scale for each of its columns.
        let slabs = tall.div_ceil(128);
        let products = if is_scaled { depth } else { 0 };
        let registers = wide / 2 * (slabs + products) + if problem.scaling == Scaling::Rows { wide / 4 } else { 0 };
        let has_scales = matches!(problem.scaling, Scaling::Blocks | Scaling::Rows);
        let is_deep_enough = has_scales && rows <= 128 && problem.k.is_some_and(|k| k.div_ceil(BLOCK) % depth == 0);
        registers <= if problem.is_regular && depth == 1 { 192 } else { 160 }
            && self.stages() >= 3
            && (rows >= 64
                || problem.is_regular && problem.alignment.is_none() && cluster == 1 && [64, 128].contains(&columns))
            && (split == 1 || problem.may_split && problem.is_regular && cluster == 1 && rows <= 128 && columns <= 128)
            && (columns <= 192 || !is_scaled)
            && (depth == 1 || is_deep_enough && problem.is_regular)
            && problem.alignment.is_none_or(|alignment| alignment.is_multiple_of(rows))
            && (problem.is_regular || rows <= 128 && [32, 64, 128].contains(&columns))
            && if cluster > 1 { problem.may_cluster && problem.is_regular } else { down_first }
    }

    /// The cycles that the busiest multiprocessor takes.
    fn cost(&self, problem: &Problem, height: Height) -> f64 {
        // Blocks in a cluster cannot skip a tile. Counts scatter around what is expected, so some need one more.
        let is_uneven = height.expected < height.capacity;
        let tiles = problem.batches as f64
            * match self.cluster {
                1 if is_uneven => {
                    let scattered = [2, 3, 4, 5, 6].map(|quarters| (height.expected * quarters).div_ceil(4));
                    scattered.map(|m| self.tiles(m.min(height.capacity), problem.n) as f64).iter().sum::<f64>() / 5.0
                }
                _ => self.tiles(height.capacity, problem.n) as f64,
            };
        let slots = self.slots(problem) as f64;
        let waves = (tiles / slots).ceil();
        // The expected count is only a guess, so much work must never be done blindly. Nor need a full chip split K.
        if problem.is_masked && self.cluster > 1 && waves > 2.0 || self.split > 1 && waves > 1.0 {
            return f64::INFINITY;
        }
        let (tall, wide) = self.sides();
        let [rows, columns, tall, wide, depth, cluster] =
            [self.rows, self.columns, tall, wide, self.depth, self.cluster].map(|x| x as f64);

        // One step takes 128 bytes of each row of both operands. A slab is 64 rows of the tile.
        let slabs = tall / 64.0;
        let slab = (2.0 * wide).max(64.0 + wide);
        let shared_memory = slabs * (64.0 + wide) + rows + columns;
        let (k_each, one_warpgroup) = match problem.scaling {
            Scaling::None => (64, 0.0),
            _ => {
                let selects =
                    if BLOCK.is_multiple_of(self.columns) { 0 } else { self.columns >> self.columns.trailing_zeros() };
                let scaling = wide * 0.6 + 6.0 * selects as f64;
                (BLOCK, (slabs / 2.0).ceil() * (slab + (PRODUCT_LATENCY + scaling) / depth + 30.0))
            }
        };
        let arithmetic = (slabs * slab + 40.0).max(one_warpgroup).max(shared_memory);
        let live_rows = rows.min(height.capacity as f64);
        let fetched = if self.down_first { live_rows + columns / cluster } else { live_rows / cluster + columns };
        let loads = (128.0 * fetched / L2_BYTES).max(LOAD_LATENCY / (self.stages() as f64 * depth));
        // One warp starts all the copies, in about twice as many instructions for a pair.
        let loads = loads.max(190.0 * cluster);
        let steps = problem.k.unwrap_or(TYPICAL_K).div_ceil(k_each);
        let own_steps = (steps.next_multiple_of(self.depth * self.split) / self.split) as f64;
        let weights = (problem.batches * problem.n) as f64 * steps as f64 * 128.0 / MEMORY_BYTES;
        let loops = overlapped(waves * own_steps * overlapped(arithmetic, loads), weights);
        let epilogue = 300.0 + rows * columns / 32.0;
        let pairing = if self.cluster > 1 { 1500.0 } else { 0.0 };
        let exchange = if self.split > 1 { 800.0 + 4.0 * rows * columns / CLUSTER_BYTES } else { 0.0 };
        // A width that splits lines of the cache must win clearly.
        let handicap = if problem.scaling == Scaling::None && !self.columns.is_multiple_of(64) { 1.03 } else { 1.0 };
        (loops + waves * epilogue + pairing + exchange) * handicap
    }
}

/// Of two things that go on together, neither hides wholly behind the other.
fn overlapped(first: f64, second: f64) -> f64 {
    first.max(second) + 0.15 * first.min(second)
}

impl Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.rows, self.columns)?;
        if self.depth > 1 {
            write!(f, " depth={}", self.depth)?;
        }
        if self.split > 1 {
            write!(f, " split={}", self.split)?;
        }
        if self.cluster > 1 {
            write!(f, " multicast={}", if self.down_first { 'b' } else { 'a' })?;
        }
        Ok(())
    }
}

impl Problem {
    fn legal(&self) -> Vec<Config> {
        let mut all = Vec::new();
        for rows in [16, 32, 64, 128, 256] {
            for columns in WIDTHS.into_iter().chain([256]) {
                for depth in [1, 2, 4] {
                    for (cluster, down_first) in [(1, true), (2, true), (2, false)] {
                        all.extend([1, 2, 3, 4, 8].map(|split| Config {
                            rows,
                            columns,
                            depth,
                            cluster,
                            split,
                            down_first,
                        }));
                    }
                }
            }
        }
        all.retain(|config| config.suits(self));
        all
    }

    /// Every configuration that can run, the cheapest first.
    pub fn ranked(&self, height: Height) -> Vec<Config> {
        let mut all = self.legal();
        all.sort_by(|x, y| x.cost(self, height).total_cmp(&y.cost(self, height)));
        all
    }

    pub fn choose(&self, height: Height) -> Config {
        thread_local! {
            static MENUS: RefCell<FxHashMap<Problem, Vec<Config>>> = RefCell::default();
        }
        MENUS.with_borrow_mut(|menus| self.cheapest(menus.entry(*self).or_insert_with(|| self.menu()), height))
    }

    fn menu(&self) -> Vec<Config> {
        let legal = self.legal();
        let mut heights = ANCHORS.map(|m| Height { capacity: m, expected: m }).to_vec();
        if self.is_masked {
            heights.extend([32, 128, 256, 1024].map(|m| Height { capacity: 8 * m, expected: m }));
        }
        heights.into_iter().map(|height| self.cheapest(&legal, height)).collect()
    }

    fn cheapest(&self, configs: &[Config], height: Height) -> Config {
        let costs = configs.iter().map(|config| (config.cost(self, height), *config));
        costs.min_by(|x, y| x.0.total_cmp(&y.0)).expect("64x64 suits every problem").1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dense(n: u64, k: u64) -> Problem {
        Problem {
            n,
            k: Some(k),
            batches: 1,
            is_masked: false,
            alignment: None,
            scaling: Scaling::Blocks,
            is_regular: true,
            multiprocessors: 132,
            may_cluster: true,
            may_split: true,
        }
    }

    fn full(m: u64) -> Height {
        Height { capacity: m, expected: m }
    }

    #[test]
    fn no_tile_meets_three_blocks_of_scales() {
        for width in WIDTHS {
            assert!((0..BLOCK).all(|tile| tile * width % BLOCK + width <= 2 * BLOCK), "{width}");
        }
    }

    #[test]
    fn an_odd_width_is_chosen_where_it_fills_the_chip() {
        let config = dense(2112, 7168).choose(full(4096));
        assert!(!config.columns.is_power_of_two(), "{config}");
    }

    #[test]
    fn k_is_split_only_where_tiles_are_few() {
        assert!(dense(2112, 7168).choose(full(64)).split > 1);
        assert_eq!(dense(32768, 512).choose(full(64)).split, 1);
        assert_eq!(dense(2112, 7168).choose(full(4096)).split, 1);
        assert_eq!(Problem { may_split: false, ..dense(2112, 7168) }.choose(full(64)).split, 1);
    }

    #[test]
    fn the_operands_of_a_few_rows_swap_sides() {
        assert_eq!(dense(7168, 2048).choose(full(4)).rows, 16);
    }

    #[test]
    fn a_large_masked_gemm_can_skip_tiles_whatever_is_expected() {
        let problem = Problem { batches: 32, is_masked: true, ..dense(4096, 2048) };
        for m in [64, 500, 4096] {
            assert_eq!(problem.choose(full(m)).cluster, 1);
        }
    }
}
