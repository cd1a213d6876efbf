//! Rewrites and analyses of the tile IR that know no target.

pub mod edit;
pub mod facts;
pub mod poly;
pub mod view;
