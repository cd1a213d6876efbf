//! Which accesses of other programs happen before a program's next one.
//!
//! Releases form a graph, which is searched only when two accesses conflict, and only as far back as the older one. So
//! a lock that passes through n programs costs O(n), where vector clocks would cost O(n²).

use std::collections::BinaryHeap;

use rustc_hash::{FxHashMap, FxHashSet};

/// A release, by its number. Time is counted in these: an access at time `t` comes before release `t` is made.
pub type Release = u32;

struct Node {
    program: u64,
    /// It publishes its program's accesses up to this time.
    time: u32,
    /// And all that these publish.
    earlier: Vec<Release>,
}

#[derive(Default)]
pub struct Releases(Vec<Node>);

impl Releases {
    pub fn now(&self) -> u32 {
        self.0.len() as u32
    }

    pub fn add(&mut self, program: u64, time: u32, earlier: Vec<Release>) -> Release {
        self.0.push(Node { program, time, earlier });
        self.now() - 1
    }
}

/// What one program has acquired.
#[derive(Default)]
pub struct Past {
    /// What its next release must pass on.
    direct: Vec<Release>,
    unsearched: BinaryHeap<Release>,
    found: FxHashSet<Release>,
    /// By program, the time up to which its accesses are known to be over.
    known: FxHashMap<u64, u32>,
}

impl Past {
    pub fn acquire(&mut self, release: Release) {
        if self.found.insert(release) {
            self.direct.push(release);
            self.unsearched.push(release);
        }
    }

    /// `continued` are the releases that lay at the same addresses, which whoever acquires this one acquires too.
    pub fn release(&mut self, program: u64, continued: Vec<Release>, releases: &mut Releases) -> Release {
        let own = releases.add(program, releases.now(), std::mem::take(&mut self.direct));
        self.direct.push(own);
        if continued.is_empty() { own } else { releases.add(program, own, [continued, vec![own]].concat()) }
    }

    pub fn includes(&mut self, program: u64, time: u32, releases: &Releases) -> bool {
        loop {
            if self.known.get(&program).is_some_and(|&known| known >= time) {
                return true;
            }
            let Some(&latest) = self.unsearched.peek().filter(|&&latest| latest >= time) else { return false };
            self.unsearched.pop();
            let node = &releases.0[latest as usize];
            let known = self.known.entry(node.program).or_default();
            *known = node.time.max(*known);
            self.unsearched.extend(node.earlier.iter().filter(|&&earlier| self.found.insert(earlier)));
        }
    }
}
