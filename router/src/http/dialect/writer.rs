//! Runs a chat request, and has a dialect write its answer block by block.
//!
//! A whole answer goes through the same calls as a streamed one, so the two cannot differ.

use axum::response::{Response, sse};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::chat::{self, Block, ChatRequest, Event, Finish, Part, TokenLogprob, ToolCall};
use crate::http::app::AppState;
use crate::http::response;
use crate::types::Error;

/// One API's spelling of an answer. `index` counts the blocks from 0, and one block is open at a time.
pub trait Writer: Send + 'static {
    const ROUTE: &str;
    /// Whether each event has a `sequence_number`.
    const NUMBERS_EVENTS: bool;

    fn begin(&mut self, prompt_tokens: usize, events: &mut Events);
    /// With `logprobs`: a token, before the text that it brings.
    fn token(&mut self, _chosen: TokenLogprob, _top: Vec<TokenLogprob>) {}
    /// `block` has no text yet.
    fn open(&mut self, index: usize, block: &Block, events: &mut Events);
    fn extend(&mut self, index: usize, block: &Block, text: &str, events: &mut Events);
    /// `finish` if the answer ends with this block.
    fn close(&mut self, index: usize, block: Block, finish: Option<&Finish>, events: &mut Events);
    fn finish(&mut self, finish: &Finish, events: &mut Events);
    fn fail(&mut self, error: &Error, events: &mut Events);
    /// After `finish`.
    fn body(&self) -> impl Serialize;
}

/// The events that wait to be sent.
pub struct Events {
    streamed: bool,
    sequence_number: Option<u64>,
    waiting: Vec<sse::Event>,
}

impl Events {
    /// `fields` gives a JSON object, and is not called if the answer is not streamed.
    pub fn push(&mut self, kind: &str, fields: impl FnOnce() -> Value) {
        if !self.streamed {
            return;
        }
        let mut data = json!({"type": kind});
        if let Some(number) = &mut self.sequence_number {
            data["sequence_number"] = (*number).into();
            *number += 1;
        }
        if let (Value::Object(data), Value::Object(fields)) = (&mut data, fields()) {
            data.extend(fields);
        }
        self.waiting.push(sse::Event::default().event(kind).data(data.to_string()));
    }
}

/// Whether a call's arguments have reached their end.
pub fn is_whole(call: &ToolCall) -> bool {
    serde_json::from_str::<IgnoredAny>(&call.arguments).is_ok()
}

/// An answer in progress.
struct Blocks<W> {
    writer: W,
    events: Events,
    closed: usize,
    open: Option<Block>,
}

impl<W: Writer> Blocks<W> {
    fn push(&mut self, event: Event) {
        match (event, &self.open) {
            (Event::Token { chosen, top }, _) => self.writer.token(chosen, top),
            (Event::Reasoning(text), Some(Block::Reasoning(_)))
            | (Event::Text(text), Some(Block::Text(_)))
            | (Event::CallArguments { text, .. }, _) => self.extend(&text),
            (Event::Reasoning(text), _) => {
                self.open(Block::Reasoning(String::new()));
                self.extend(&text);
            }
            (Event::Text(text), _) => {
                self.open(Block::Text(String::new()));
                self.extend(&text);
            }
            (Event::CallStart { id, name, .. }, _) => {
                self.open(Block::Call(ToolCall { id, name, arguments: String::new() }));
            }
            (Event::CallEnd, _) => self.close(None),
            (Event::Finish(finish), _) => {
                self.close(Some(&finish));
                self.writer.finish(&finish, &mut self.events);
            }
        }
    }

    fn open(&mut self, block: Block) {
        self.close(None);
        self.writer.open(self.closed, self.open.insert(block), &mut self.events);
    }

    fn extend(&mut self, more: &str) {
        if let Some(block) = &mut self.open {
            self.writer.extend(self.closed, block, more, &mut self.events);
            let (Block::Reasoning(text) | Block::Text(text) | Block::Call(ToolCall { arguments: text, .. })) = block;
            text.push_str(more);
        }
    }

    fn close(&mut self, finish: Option<&Finish>) {
        if let Some(block) = self.open.take() {
            self.writer.close(self.closed, block, finish, &mut self.events);
            self.closed += 1;
        }
    }
}

/// A request that cannot start gets its status even if it asked for a stream, so that clients can retry it.
pub async fn respond<W: Writer>(
    app: &AppState,
    request: ChatRequest,
    streamed: bool,
    writer: W,
) -> Result<Response, Error> {
    let characters = |part: &Part| if let Part::Text(text) = part { text.chars().count() } else { 0 };
    let characters = request.messages.iter().flat_map(|message| &message.content).map(characters).sum();
    let headers = response::compute_headers(app, characters);
    let answer = chat::start(&app.generator, W::ROUTE, request).await?;

    let events = Events { streamed, sequence_number: W::NUMBERS_EVENTS.then_some(0), waiting: Vec::new() };
    let mut blocks = Blocks { writer, events, closed: 0, open: None };
    blocks.writer.begin(answer.prompt_tokens(), &mut blocks.events);
    let mut answer = answer.events().boxed();
    if streamed {
        let first = stream::iter(std::mem::take(&mut blocks.events.waiting));
        let rest = answer.flat_map(move |event| {
            match event {
                Ok(event) => blocks.push(event),
                Err(error) => blocks.writer.fail(&error, &mut blocks.events),
            }
            stream::iter(std::mem::take(&mut blocks.events.waiting))
        });
        return Ok(response::sse(headers, first.chain(rest)));
    }
    while let Some(event) = answer.next().await.transpose()? {
        let stats = if let Event::Finish(finish) = &event { Some(finish.stats.clone()) } else { None };
        blocks.push(event);
        if let Some(stats) = stats {
            return Ok(response::json(headers, &stats, blocks.writer.body()));
        }
    }
    Err(Error::Generation("the answer broke off".into()))
}
