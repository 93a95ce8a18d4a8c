//! Runs a chat request, and gives its answer as events.

use futures_util::{Stream, StreamExt, stream};

use super::events::Event;
use super::parser::ChatParser;
use super::request::ChatRequest;
use crate::pipeline::{Generation, Generator, Preprocessor};
use crate::telemetry::reject;
use crate::types::Error;

/// The APIs that read a `ChatStream` repeat the whole answer in their last events, and its logprobs as JSON values.
const TEXT_TOKEN_BYTES: usize = 64;
const LOGPROB_BYTES: usize = 4096;

/// Starts one answer. A request that is refused is logged and counted under `route`.
pub async fn start(generator: &Generator, route: &'static str, request: ChatRequest) -> Result<ChatStream, Error> {
    let logprobs = request.logprobs;
    let (request, config) = request.prepare(generator).map_err(|error| reject(route, error))?;
    let top_tokens = request.parameters.top_n_tokens.unwrap_or(0) as usize;
    let generation = generator.start(route, request, 1).await?.remove(0);
    let token_bytes = TEXT_TOKEN_BYTES + if logprobs { (1 + top_tokens) * LOGPROB_BYTES } else { 0 };
    Ok(ChatStream { parser: config.parser(&generation.prompt), generation, token_bytes })
}

/// The length of the request's prompt, even if that is too long to be answered.
pub async fn count_tokens(generator: &Generator, request: ChatRequest) -> Result<usize, Error> {
    // Images make this work for the shard, which only so many requests may ask for at once.
    let _place = generator.preprocessor.vision.as_ref().map(|_| generator.take_place()).transpose()?;
    let preprocessor = generator.preprocessor.for_adapter(request.parameters.adapter.as_deref())?;
    let (text, _) = preprocessor.render(request.prepare(generator)?.0.prompt).await?;
    let count = move |Preprocessor { tokenizer, validator, .. }: &Preprocessor| {
        Ok(tokenizer.tokenize(&text, false, None, validator.max_input_tokens)?.len())
    };
    preprocessor.on_worker(count).await
}

/// An answer in progress. Dropping it cancels the request.
pub struct ChatStream {
    generation: Generation,
    parser: ChatParser,
    /// What its reader keeps of each token.
    token_bytes: usize,
}

impl ChatStream {
    pub fn prompt_tokens(&self) -> usize {
        self.generation.prompt.tokens.len()
    }

    /// Ends with `Event::Finish`, or with an error.
    pub fn events(self) -> impl Stream<Item = Result<Event, Error>> + Send + 'static {
        let by_token = stream::unfold(self, |mut this| async {
            let events = match this.generation.next_kept(this.token_bytes).await? {
                Ok(output) => this.parser.push(&output).into_iter().map(Ok).collect(),
                Err(error) => vec![Err(error)],
            };
            Some((stream::iter(events), this))
        });
        by_token.flatten()
    }
}
