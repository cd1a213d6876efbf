//! Launches `sample.py`.

use smalti_kernels::{Call, Program, Tensor, program};

use super::{Kernels, warps_for};
use crate::Result;

static ADJUST: Program = program!("sample.py", "adjust");
static LIKELIEST: Program = program!("sample.py", "likeliest");
static DRAW: Program = program!("sample.py", "draw");
static SCORE: Program = program!("sample.py", "score");

/// What some row needs beyond its likeliest token.
pub struct Passes {
    pub changes: Tensor,
    pub draws: bool,
    pub scores: bool,
}

impl Kernels<'_> {
    pub fn sample(&self, logits: &Tensor, settings: &Tensor, passes: &Passes, results: &Tensor) -> Result<()> {
        let (rows, vocabulary, changes) = (logits.shape()[0], logits.shape()[1], passes.changes.shape()[0]);
        let mut call = Call::over([changes.div_ceil(128), 1, 1])?;
        call.array(logits).pointer(&passes.changes).size(changes, 1).constant(128);
        self.launch(&ADJUST, call, 4)?;

        let side = if self.tuning.is_cpu() { 256 } else { vocabulary.next_power_of_two().clamp(128, 8192) };
        let programs =
            [(&LIKELIEST, true, None), (&DRAW, passes.draws, Some(settings)), (&SCORE, passes.scores, Some(settings))];
        for (program, _, settings) in programs.into_iter().filter(|&(_, is_needed, _)| is_needed) {
            let mut call = Call::over([rows, 1, 1])?;
            settings
                .into_iter()
                .fold(call.array(logits), Call::array)
                .array(results)
                .size(vocabulary, 16)
                .constant(side);
            self.launch(program, call, warps_for(side))?;
        }
        Ok(())
    }
}
