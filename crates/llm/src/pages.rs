//! Who holds each page of the cache, and which pages keep a prefix that another sequence could share.

use std::collections::{BTreeMap, HashMap};

use crate::Token;

/// The tokens in a page of the cache.
pub const PAGE_TOKENS: u64 = 16;
pub const PAGE: usize = PAGE_TOKENS as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page(pub u32);

/// Stands for a run of whole pages from the start of a sequence. The default is the empty one.
///
/// None is given out twice, and tokens are compared rather than their hashes, so a page is never taken for another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Prefix(u64);

type Key = (Prefix, [Token; PAGE]);

#[derive(Clone, Default)]
struct State {
    holders: u32,
    /// What it holds, once it is full.
    key: Option<Key>,
    /// Its place in `idle`.
    released: u64,
}

pub struct Pages {
    /// Of the pages that have ever been used.
    states: Vec<State>,
    count: usize,
    empty: Vec<Page>,
    /// Pages that nobody holds and that keep a prefix, the longest unused first.
    idle: BTreeMap<u64, Page>,
    /// Clients choose the tokens, so the hash is a keyed one.
    known: HashMap<Key, (Page, Prefix)>,
    clock: u64,
}

impl Pages {
    pub fn new(count: usize) -> Self {
        Self { states: Vec::new(), count, empty: Vec::new(), idle: BTreeMap::new(), known: HashMap::new(), clock: 0 }
    }

    /// Those that nobody holds.
    pub fn free(&self) -> usize {
        self.count - self.states.len() + self.empty.len() + self.idle.len()
    }

    /// Those of the free that keep a prefix.
    pub fn cached(&self) -> usize {
        self.idle.len()
    }

    /// A page to write. One that keeps a prefix is taken last.
    pub fn take(&mut self) -> Option<Page> {
        if self.empty.is_empty() && self.states.len() < self.count {
            self.empty.push(Page(self.states.len() as u32));
            self.states.push(State::default());
        }
        let page = self.empty.pop().or_else(|| Some(self.idle.pop_first()?.1))?;
        let state = &mut self.states[page.0 as usize];
        state.holders = 1;
        state.key.take().and_then(|key| self.known.remove(&key));
        Some(page)
    }

    /// Takes hold of the page that has these tokens after this prefix, if there is one.
    pub fn share(&mut self, before: Prefix, tokens: &[Token; PAGE]) -> Option<(Page, Prefix)> {
        let (page, prefix) = *self.known.get(&(before, *tokens))?;
        let state = &mut self.states[page.0 as usize];
        if state.holders == 0 {
            self.idle.remove(&state.released);
        }
        state.holders += 1;
        Some((page, prefix))
    }

    /// Offers a page that has just been filled. If another has the same already, the caller gets that in its place.
    pub fn publish(&mut self, page: Page, before: Prefix, tokens: &[Token; PAGE]) -> (Page, Prefix) {
        if let Some(same) = self.share(before, tokens) {
            self.release(&[page]);
            return same;
        }
        self.clock += 1;
        self.states[page.0 as usize].key = Some((before, *tokens));
        self.known.insert((before, *tokens), (page, Prefix(self.clock)));
        (page, Prefix(self.clock))
    }

    /// Lets go of a sequence's pages. Its last are reused first, since they are of no use without those before.
    pub fn release(&mut self, pages: &[Page]) {
        for &page in pages.iter().rev() {
            let state = &mut self.states[page.0 as usize];
            state.holders -= 1;
            match state.key {
                _ if state.holders > 0 => {}
                None => self.empty.push(page),
                Some(_) => {
                    self.clock += 1;
                    state.released = self.clock;
                    self.idle.insert(self.clock, page);
                }
            }
        }
    }
}
