//! Launches `experts.py`.

use smalti_kernels::{Call, Program, Tensor, program};

use super::Kernels;
use super::linear::tile_rows;
use crate::Result;
use crate::config::Experts;
use crate::scratch::Routing;

static ROUTE: Program = program!("experts.py", "route");
static GROUP: Program = program!("experts.py", "group");

/// That of the library's grouped GEMM. The CPU's are no wider.
pub const WIDEST_ALIGNMENT: u64 = 64;

/// The rows of a grouped product.
pub struct Groups {
    /// The expert of each, or -1.
    pub owners: Tensor,
    /// Each expert's start on a multiple of this.
    pub alignment: u64,
}

/// Enough for any choice of experts by so many tokens.
pub fn grouped_rows(experts: Experts, tokens: u64, alignment: u64) -> u64 {
    let pairs = tokens * experts.chosen;
    (pairs + pairs.min(experts.count) * (alignment - 1)).next_multiple_of(alignment)
}

impl Kernels<'_> {
    /// Fills the choices, shares, places and sources of `routing`.
    pub fn route(&self, experts: Experts, logits: &Tensor, routing: &Routing) -> Result<Groups> {
        let (tokens, Experts { count, chosen, .. }) = (logits.shape()[0], experts);
        let mut call = Call::over([tokens, 1, 1])?;
        call.array(logits).pointer(&routing.choices).pointer(&routing.shares);
        call.constants([count, chosen]).constant(experts.renormalises);
        self.launch(&ROUTE, call, 1)?;

        let expected = (tokens * chosen).div_ceil(count);
        let alignment = if self.tuning.is_cpu() { tile_rows(&self.tuning, expected) } else { WIDEST_ALIGNMENT };
        let rows = grouped_rows(experts, tokens, alignment);
        let (mut call, owners) = (Call::over([count, 1, 1])?, routing.owners.narrowed(0, 0, rows));
        call.pointer(&routing.choices).pointer(&routing.places).pointer(&routing.sources).pointer(&owners);
        call.size(tokens * chosen, 1).size(rows, 1).size(alignment, 1);
        call.constants([chosen, (count + 1).next_power_of_two(), if self.tuning.is_cpu() { 64 } else { 512 }]);
        self.launch(&GROUP, call, 4)?;
        Ok(Groups { owners, alignment })
    }
}
