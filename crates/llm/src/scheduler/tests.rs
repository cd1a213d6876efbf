//! The scheduler against a model whose every token depends on all that its pages hold.

use std::sync::mpsc::{Receiver, channel};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::pages::PAGE;
use crate::{Event, Request, Score, Token};

const VOCABULARY: u64 = 3;

fn mix(state: u64, value: u64) -> u64 {
    (state.rotate_left(23) ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// A token's entry in the cache, or with no token the logits, from the entries before.
fn entry(before: impl Iterator<Item = u64>, token: Option<Token>) -> u64 {
    before.chain(token.map(u64::from)).fold(0, mix)
}

fn outcome(logits: u64) -> Outcome {
    let score = Score { logprob: (logits >> 44) as f32, top: Vec::new() };
    Outcome { token: Some(((logits >> 32) % VOCABULARY) as Token), score: Some(score) }
}

fn step(scheduler: &mut Scheduler, cache: &mut [u64]) {
    let (chunks, mut outcomes) = (scheduler.chunks(), Vec::new());
    assert!(chunks.iter().map(|chunk| chunk.positions.len()).sum::<usize>() <= scheduler.limits.step_tokens);
    for Chunk { sequence, positions, wanted } in chunks {
        let slot = |position: usize| sequence.pages[position / PAGE].0 as usize * PAGE + position % PAGE;
        assert!(!positions.is_empty());
        for position in positions {
            cache[slot(position)] = entry((0..position).map(|at| cache[slot(at)]), Some(sequence.tokens[position]));
        }
        outcomes.extend(wanted.map(|position| outcome(entry((0..=position).map(|at| cache[slot(at)]), None))));
    }
    assert!(outcomes.len() <= scheduler.limits.logit_rows);
    scheduler.advance(outcomes);
}

/// The events but the last, with no cache and no scheduler.
fn alone(request: &Request) -> Vec<Event> {
    let (mut entries, mut tokens, mut events, mut scores) =
        (Vec::new(), request.prompt.clone(), Vec::new(), Vec::new());
    for position in 0..tokens.len() + request.max_tokens.unwrap().max(1) - 1 {
        entries.push(entry(entries.iter().copied(), Some(tokens[position])));
        let Outcome { token, score } = outcome(entry(entries.iter().copied(), None));
        if position + 1 < request.prompt.len() {
            scores.extend(score);
        } else if request.max_tokens != Some(0) {
            tokens.extend(token);
            events.push(Event::Token(token.unwrap(), score));
        }
    }
    request.scores_prompt.then_some(Event::Prompt(scores)).into_iter().chain(events).collect()
}

/// Each request comes with the step at which it is cancelled, if any.
fn serve(limits: Limits, requests: &[(Request, Option<u64>)]) -> (Vec<Receiver<Event>>, Statistics) {
    let (mut scheduler, mut cache) = (Scheduler::new(limits), vec![0; limits.pages * PAGE]);
    let (mut waiting, mut receivers, mut cancellations) = (VecDeque::new(), Vec::new(), Vec::new());
    for (request, cancelled_at) in requests {
        let (sender, receiver) = channel();
        let listener = Box::new(move |event| sender.send(event).unwrap());
        let sequence = Sequence::new(request.clone(), listener, limits.pages * PAGE, VOCABULARY as usize).unwrap();
        cancellations.push((sequence.cancelled.clone(), *cancelled_at));
        waiting.push_back(sequence);
        receivers.push(receiver);
    }
    while !waiting.is_empty() || scheduler.load() > 0 {
        let now = scheduler.counters.steps;
        assert!(now < 10_000, "it makes no progress");
        for (flag, _) in cancellations.iter().filter(|(_, at)| *at == Some(now)) {
            flag.store(true, std::sync::atomic::Ordering::Relaxed);
        }
        scheduler.make_room();
        while let Some(sequence) = waiting.pop_front() {
            if let Some(refused) = scheduler.admit(sequence) {
                waiting.push_front(refused);
                break;
            }
        }
        step(&mut scheduler, &mut cache);
        scheduler.outbox.drain(..).for_each(Letter::deliver);
    }
    assert_eq!(scheduler.ended, requests.len());
    (receivers, scheduler.statistics())
}

fn request(prompt: Vec<Token>, answer: usize) -> Request {
    Request { max_tokens: Some(answer), ..Request::new(prompt) }
}

/// Most prompts start alike.
fn requests() -> impl Strategy<Value = (Request, Option<u64>)> {
    let prompt = (0..2u32, 0..50usize, prop::collection::vec(0..2u32, 1..10));
    let prompt = prompt.prop_map(|(token, length, own)| [vec![token; length], own].concat());
    let whole = (prompt, 0..37usize, prop::bool::weighted(0.2));
    let whole = whole.prop_map(|(prompt, answer, scores_prompt)| Request { scores_prompt, ..request(prompt, answer) });
    (whole, prop::option::weighted(0.2, 0..80u64))
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_request_gets_what_it_would_alone_and_every_page_comes_back(
        requests in prop::collection::vec(requests(), 1..14),
        (pages, sequences, spare_tokens, spare_logits, shares_prefixes) in (6..16usize, 1..8usize, 0..40usize, 0..5usize, any::<bool>()),
    ) {
        let (step_tokens, logit_rows) = (sequences + spare_tokens, sequences + spare_logits);
        let (receivers, statistics) = serve(Limits { pages, sequences, step_tokens, logit_rows, shares_prefixes }, &requests);
        prop_assert_eq!(statistics.free_pages, pages as u64);
        for ((request, cancelled_at), receiver) in requests.iter().zip(receivers) {
            let mut events = Vec::from_iter(receiver);
            match events.pop() {
                Some(Event::End { finish: Finish::Length, .. }) => prop_assert_eq!(events, alone(request)),
                Some(Event::End { finish: Finish::Cancelled, .. }) if cancelled_at.is_some() => {
                    prop_assert!(alone(request).starts_with(&events));
                }
                last => prop_assert!(false, "it ended with {:?}", last),
            }
        }
    }
}

const EIGHT_PAGES: Limits = Limits { pages: 8, sequences: 4, step_tokens: 256, logit_rows: 4, shares_prefixes: true };

#[test]
fn sequences_that_outgrow_the_cache_take_turns() {
    let requests = Vec::from_iter((0..4).map(|at| (request((0..30).map(|i| u32::from(i == at)).collect(), 60), None)));
    let (receivers, statistics) = serve(EIGHT_PAGES, &requests);
    assert!(statistics.preemptions > 0);
    assert_eq!((statistics.free_pages, statistics.generated_tokens), (8, 240));
    for ((request, _), receiver) in requests.iter().zip(receivers) {
        assert!(Vec::from_iter(receiver).starts_with(&alone(request)));
    }
}

#[test]
fn a_prefix_is_computed_once_but_never_the_last_token() {
    let requests = [40, 40, 32, 33].map(|length| (request(vec![1; length], 1), None));
    let (receivers, _) = serve(Limits { sequences: 1, ..EIGHT_PAGES }, &requests);
    let shared = receivers.iter().map(|receiver| match receiver.iter().last() {
        Some(Event::End { shared_tokens, .. }) => shared_tokens,
        last => panic!("it ended with {last:?}"),
    });
    assert_eq!(Vec::from_iter(shared), [0, 32, 16, 32]);
}

#[test]
fn a_short_prompt_does_not_wait_for_the_end_of_a_long_one() {
    let requests = [(request(vec![0; 100], 1), Some(2)), (request(vec![1; 4], 1), Some(2))];
    let (receivers, _) = serve(Limits { step_tokens: 16, ..EIGHT_PAGES }, &requests);
    assert_eq!(Vec::from_iter(receivers.iter().map(|events| events.iter().count())), [1, 2]);
}
