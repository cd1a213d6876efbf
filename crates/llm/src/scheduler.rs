//! Chooses what goes into each step of one replica. It knows no device.
//!
//! Sequences are served in the order of their arrival. Each gets one token in every step, and prompts share what is
//! left. When pages run out the youngest gives up its own, and is computed again later. No sequence is longer than the
//! cache, so the oldest always finishes.

use std::collections::VecDeque;
use std::ops::Range;

use crate::pages::Pages;
use crate::sequence::{Letter, Outcome, Sequence};
use crate::{Finish, Statistics};

/// A long prompt leaves one in so many tokens of a step to those behind it, so that a short one need not wait for its end.
const YIELDED_PART: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub pages: usize,
    /// At most as many as either of the next two.
    pub sequences: usize,
    pub step_tokens: usize,
    pub logit_rows: usize,
    pub shares_prefixes: bool,
}

/// The tokens of one sequence in a step.
pub struct Chunk<'a> {
    pub sequence: &'a Sequence,
    pub positions: Range<usize>,
    /// The last few of those, or none, whose logits are wanted.
    pub wanted: Range<usize>,
}

pub struct Scheduler {
    limits: Limits,
    pages: Pages,
    /// The oldest first. Each holds pages for all its tokens.
    running: Vec<Sequence>,
    preempted: VecDeque<Sequence>,
    counters: Statistics,
    /// What the caller has yet to deliver.
    pub outbox: Vec<Letter>,
    /// How many sequences have ended since the caller last took this.
    pub ended: usize,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            pages: Pages::new(limits.pages),
            running: Vec::new(),
            preempted: VecDeque::new(),
            counters: Statistics::default(),
            outbox: Vec::new(),
            ended: 0,
        }
    }

    pub fn load(&self) -> usize {
        self.running.len() + self.preempted.len()
    }

    pub fn statistics(&self) -> Statistics {
        Statistics {
            pages: self.limits.pages as u64,
            free_pages: self.pages.free() as u64,
            cached_pages: self.pages.cached() as u64,
            running: self.running.len() as u64,
            preempted: self.preempted.len() as u64,
            ..self.counters.clone()
        }
    }

    /// Ends what was cancelled, finds pages for the next token of the rest, and resumes what it can.
    pub fn make_room(&mut self) {
        self.end_where(Sequence::is_cancelled, &Finish::Cancelled);
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.missing_pages() == 0 {
                index += 1;
            } else if let Some(page) = self.pages.take() {
                sequence.pages.push(page);
            } else if let Some(mut youngest) = self.running.pop() {
                youngest.release(&mut self.pages);
                self.preempted.push_front(youngest);
                self.counters.preemptions += 1;
            }
        }
        while let Some(sequence) = self.preempted.pop_front() {
            if let Some(refused) = self.start(sequence) {
                self.preempted.push_front(refused);
                break;
            }
        }
    }

    /// Gives the sequence back if there is no room for it now.
    pub fn admit(&mut self, sequence: Sequence) -> Option<Sequence> {
        if self.preempted.is_empty() { self.start(sequence) } else { Some(sequence) }
    }

    fn start(&mut self, mut sequence: Sequence) -> Option<Sequence> {
        let most = self.limits.step_tokens - self.limits.step_tokens / YIELDED_PART;
        let pending: usize = self.running.iter().map(|it| it.pending().min(most)).sum();
        if self.running.len() == self.limits.sequences || pending >= self.limits.step_tokens {
            return Some(sequence);
        }
        if self.limits.shares_prefixes {
            sequence.share(&mut self.pages);
        }
        // With no page to spare for the others, it would be preempted before its prompt had paid.
        if sequence.missing_pages() + self.running.len().div_ceil(2) > self.pages.free() {
            sequence.release(&mut self.pages);
            return Some(sequence);
        }
        sequence.pages.extend(Vec::from_iter((0..sequence.missing_pages()).map_while(|_| self.pages.take())));
        if sequence.shared_tokens.is_none() {
            sequence.shared_tokens = Some(sequence.computed);
            self.counters.prompt_tokens += sequence.tokens.len() as u64;
            self.counters.shared_tokens += sequence.computed as u64;
        }
        self.running.push(sequence);
        None
    }

    /// One for each running sequence.
    pub fn chunks(&self) -> Vec<Chunk<'_>> {
        let spare = |limit: usize| limit - self.running.len();
        let (mut tokens, mut logits) = (spare(self.limits.step_tokens), spare(self.limits.logit_rows));
        let mut chunks = Vec::with_capacity(self.running.len());
        let mut behind: usize = self.running.iter().map(|it| it.pending() - 1).sum();
        for sequence in &self.running {
            behind -= sequence.pending() - 1;
            let (start, own) = (sequence.computed, tokens - behind.min(tokens / YIELDED_PART));
            let end = sequence.tokens.len().min(start + 1 + own).min(sequence.first_wanted() + 1 + logits);
            let wanted = sequence.wanted(end - start);
            (tokens, logits) = (tokens + 1 - (end - start), logits + 1 - wanted.len());
            chunks.push(Chunk { sequence, positions: start..end, wanted });
        }
        chunks
    }

    /// Takes an outcome for each wanted position of the chunks.
    pub fn advance(&mut self, outcomes: Vec<Outcome>) {
        let sizes = Vec::from_iter(self.chunks().iter().map(|chunk| (chunk.positions.end, chunk.wanted.len())));
        let mut outcomes = outcomes.into_iter();
        for (mut sequence, (end, wanted)) in std::mem::take(&mut self.running).into_iter().zip(sizes) {
            let (length, mut finish) = (sequence.tokens.len(), None);
            sequence.computed = end;
            for outcome in outcomes.by_ref().take(wanted) {
                finish = finish.or_else(|| sequence.advance(outcome, &mut self.outbox));
            }
            self.counters.generated_tokens += (sequence.tokens.len() - length) as u64;
            if self.limits.shares_prefixes {
                sequence.publish(&mut self.pages);
            }
            match finish {
                Some(finish) => self.end(sequence, finish),
                None => self.running.push(sequence),
            }
        }
        self.counters.steps += 1;
    }

    pub fn end_where(&mut self, ends: impl Fn(&Sequence) -> bool, finish: &Finish) {
        let mut preempted = Vec::from(std::mem::take(&mut self.preempted));
        let running = self.running.extract_if(.., |it| ends(it));
        for sequence in Vec::from_iter(running.chain(preempted.extract_if(.., |it| ends(it)))) {
            self.end(sequence, finish.clone());
        }
        self.preempted = preempted.into();
    }

    fn end(&mut self, mut sequence: Sequence, finish: Finish) {
        sequence.release(&mut self.pages);
        self.outbox.push(sequence.end(finish));
        self.ended += 1;
    }
}

#[cfg(test)]
mod tests;
