//! What a request's penalties and biases do to the logits of its next token.

use std::collections::HashMap;

use crate::{Request, Sampling, Token};

pub struct Penalties(HashMap<Token, Change>);

struct Change {
    /// Of a positive logit. A negative one is multiplied by it.
    divisor: f32,
    addend: f32,
    is_answered: bool,
}

impl Penalties {
    pub fn new(Request { prompt, sampling, .. }: &Request) -> Self {
        let mut all = Self(HashMap::new());
        for &token in prompt.iter().take_while(|_| sampling.repetition_penalty != 1.0) {
            all.of(token).divisor = sampling.repetition_penalty;
        }
        for &(token, bias) in &sampling.bias {
            all.of(token).addend += bias;
        }
        all
    }

    /// Takes in a token of the answer.
    pub fn note(&mut self, token: Token, sampling: &Sampling) {
        let &Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = sampling;
        if (repetition_penalty, presence_penalty, frequency_penalty) != (1.0, 0.0, 0.0) {
            let change = self.of(token);
            change.addend -= frequency_penalty + if change.is_answered { 0.0 } else { presence_penalty };
            (change.divisor, change.is_answered) = (repetition_penalty, true);
        }
    }

    /// For each token whose logit changes, its divisor and what is then added to it.
    pub fn changes(&self) -> impl Iterator<Item = (Token, [f32; 2])> {
        self.0.iter().map(|(&token, change)| (token, [change.divisor, change.addend]))
    }

    fn of(&mut self, token: Token) -> &mut Change {
        self.0.entry(token).or_insert(Change { divisor: 1.0, addend: 0.0, is_answered: false })
    }
}
