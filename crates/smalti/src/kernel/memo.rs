//! What has been worked out for each key so far.

use std::sync::{PoisonError, RwLock};

use rustc_hash::FxHashMap;

use super::token::Token;

/// Nothing is ever removed, so a value is borrowed with no lock held.
pub struct Memo<T> {
    positions: RwLock<FxHashMap<Box<[Token]>, usize>>,
    values: boxcar::Vec<T>,
}

impl<T> Memo<T> {
    pub fn new() -> Self {
        Self { positions: RwLock::default(), values: boxcar::Vec::new() }
    }

    #[inline]
    pub fn get(&self, key: &[Token]) -> Option<&T> {
        let position = *self.positions.read().unwrap_or_else(PoisonError::into_inner).get(key)?;
        self.values.get(position)
    }

    /// Of threads that race, the first one's value is kept.
    pub fn insert(&self, key: &[Token], value: T) -> &T {
        let mut positions = self.positions.write().unwrap_or_else(PoisonError::into_inner);
        &self.values[*positions.entry(key.into()).or_insert_with(|| self.values.push(value))]
    }
}
