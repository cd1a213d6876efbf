//! One answer, for a caller that waits for it.

use std::ops::ControlFlow;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use smalti_llm::{Event, Finish, Model, Request, Sampling};

use crate::text::Answer;
use crate::{Error, Language, Prompt, Result, StopStrings};

#[derive(Clone, Debug, Default)]
pub struct Generated {
    pub tokens: usize,
    /// Whether it ran into a limit on its length.
    pub is_cut_short: bool,
    pub first_token: Duration,
    pub last_token: Duration,
}

/// `write` gets the text piece by piece, and may end it.
pub fn generate(
    (model, language): (&Model, &Language),
    prompt: Prompt,
    max_tokens: Option<usize>,
    sampling: Sampling,
    stops: StopStrings,
    write: &mut dyn FnMut(&str) -> ControlFlow<()>,
) -> Result<Generated> {
    let end_tokens = language.end_tokens_of(model);
    let mut answer = Answer::new(&prompt, stops, end_tokens.clone(), false);
    let mut request = Request::new(prompt.tokens);
    (request.max_tokens, request.sampling, request.stop_tokens) = (max_tokens, sampling, end_tokens);

    let (start, (sender, events)) = (Instant::now(), mpsc::channel());
    let _tickets = model.submit(vec![(request, Box::new(move |event| drop(sender.send((event, start.elapsed())))))])?;
    let mut write = |text: String| if text.is_empty() { ControlFlow::Continue(()) } else { write(&text) };
    let mut generated = Generated::default();
    for (event, time) in events {
        match event {
            Event::Prompt(_) => {}
            Event::Token(token, _) => {
                if generated.tokens == 0 {
                    generated.first_token = time;
                }
                (generated.tokens, generated.last_token) = (generated.tokens + 1, time);
                if write(answer.push(&language.tokenizer, token)).is_break() || answer.is_stopped() {
                    return Ok(generated);
                }
            }
            Event::End { finish: Finish::Failed(reason), .. } => return Err(Error::Failed(reason)),
            Event::End { finish: Finish::Cancelled, .. } => break,
            Event::End { finish, .. } => {
                let _ = write(answer.finish());
                return Ok(Generated { is_cut_short: finish == Finish::Length, ..generated });
            }
        }
    }
    Err(Error::Failed("the model stopped before the answer was complete".into()))
}
