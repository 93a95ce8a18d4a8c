//! Splits an answer, as it streams, into reasoning, content and tool calls.

use std::sync::Arc;

use rand::distr::{Alphanumeric, SampleString};

use super::events::{Event, Finish, StopReason, TokenLogprob, Usage};
use super::reasoning_parser::ReasoningParser;
use super::tool_parser::{self, ToolCallParser};
use super::tools::ToolMode;
use crate::pipeline::{TokenOutput, TokenizedPrompt};
use crate::text::{Tokenizer, tags};
use crate::types::FinishReason;

/// Mistral's templates take no other length.
const CALL_ID_LENGTH: usize = 9;

/// How the answers to one request are read.
#[derive(Clone)]
pub struct ParserConfig {
    pub(super) tool_mode: ToolMode,
    pub(super) constrained: bool,
    pub(super) logprobs: bool,
    pub(super) tokenizer: Arc<Tokenizer>,
}

impl ParserConfig {
    pub fn parser(&self, prompt: &TokenizedPrompt) -> ChatParser {
        let splitter = Splitter::new(self.tool_mode.clone(), prompt.reasoning, self.constrained);
        ChatParser { config: self.clone(), splitter, open_call: None, reasoning_tokens: 0 }
    }

    pub fn may_call(&self) -> bool {
        !matches!(self.tool_mode, ToolMode::None)
    }
}

/// For one answer.
pub struct ChatParser {
    config: ParserConfig,
    splitter: Splitter,
    open_call: Option<usize>,
    reasoning_tokens: usize,
}

impl ChatParser {
    pub fn push(&mut self, output: &TokenOutput) -> Vec<Event> {
        let mut events = Vec::new();
        if self.config.logprobs {
            let entry = |id, text: String, logprob| TokenLogprob { id, bytes: text.clone().into(), text, logprob };
            let top = output.token.top.iter();
            events.push(Event::Token {
                chosen: entry(output.token.id, output.token_text.clone(), output.token.logprob),
                top: top.map(|top| entry(top.id, self.config.tokenizer.token_text(top.id), top.logprob)).collect(),
            });
        }
        let Delta { reasoning, content, tool_calls } = self.splitter.push(std::slice::from_ref(output));
        self.reasoning_tokens += usize::from(!reasoning.is_empty());
        events.extend((!reasoning.is_empty()).then_some(Event::Reasoning(reasoning)));
        if !content.is_empty() {
            events.extend(self.open_call.take().map(|index| Event::CallEnd { index }));
            events.push(Event::Text(content));
        }
        for ToolCallDelta { index, name, arguments } in tool_calls {
            if let Some(name) = name {
                events.extend(self.open_call.replace(index).map(|index| Event::CallEnd { index }));
                let id = Alphanumeric.sample_string(&mut rand::rng(), CALL_ID_LENGTH);
                events.push(Event::CallStart { index, id, name });
            }
            events.push(Event::CallArguments { index, text: arguments });
        }
        if let Some(stats) = output.stats.clone() {
            events.extend(self.open_call.take().map(|index| Event::CallEnd { index }));
            let reason = match (stats.reason, &output.stop) {
                (FinishReason::Length, _) => StopReason::Length,
                _ if self.splitter.has_tool_calls() => StopReason::ToolCalls,
                (_, Some(stop)) => StopReason::StopSequence(stop.clone()),
                _ => StopReason::EndOfTurn,
            };
            let usage = Usage {
                prompt_tokens: stats.prompt_tokens,
                cached_tokens: stats.cached_tokens,
                completion_tokens: stats.generated_tokens,
                reasoning_tokens: self.reasoning_tokens,
            };
            events.push(Event::Finish(Finish { reason, usage, stats }));
        }
        events
    }
}

/// What some tokens add to an assistant's message.
pub struct Delta {
    pub reasoning: String,
    pub content: String,
    pub tool_calls: Vec<ToolCallDelta>,
}

pub struct ToolCallDelta {
    /// Among the answer's calls.
    pub index: usize,
    /// Only in a call's first delta.
    pub name: Option<String>,
    pub arguments: String,
}

/// For one answer.
struct Splitter {
    tool_mode: ToolMode,
    constrained: bool,
    reasoning_parser: Option<ReasoningParser>,
    tool_parser: Option<ToolCallParser>,
    calls: usize,
}

impl Splitter {
    /// `in_reasoning` if the prompt has opened the reasoning, and `constrained` if the answer follows a grammar.
    pub fn new(tool_mode: ToolMode, in_reasoning: bool, constrained: bool) -> Self {
        // What a grammar has the model write is the answer, whatever it looks like.
        let reasoning_parser = (in_reasoning || !constrained).then(|| ReasoningParser::new(in_reasoning));
        let tool_parser = if let ToolMode::Parse { names, .. } = &tool_mode {
            Some(ToolCallParser::new(names.clone()))
        } else {
            None
        };
        Self { tool_mode, constrained, reasoning_parser, tool_parser, calls: 0 }
    }

    pub fn has_tool_calls(&self) -> bool {
        self.calls > 0
    }

    pub fn push(&mut self, outputs: &[TokenOutput]) -> Delta {
        let last = outputs.last().is_some_and(|output| output.stats.is_some());
        let text = self.text_with_markers(outputs);
        let (reasoning, mut content) = match &mut self.reasoning_parser {
            Some(reasoning_parser) => reasoning_parser.push(&text, last),
            None => (String::new(), text),
        };

        let mut tool_calls = Vec::new();
        if let (ToolMode::Parse { parallel, .. }, Some(tool_parser)) = (&self.tool_mode, &mut self.tool_parser) {
            let found;
            (content, found) = tool_parser.push(&content, last);
            if self.constrained {
                content.clear(); // a forced call that its token limit cut short
            }
            for call in found.into_iter().take(if *parallel { usize::MAX } else { 1 - self.calls }) {
                tool_calls.push(ToolCallDelta { index: self.calls, name: Some(call.name), arguments: call.arguments });
                self.calls += 1;
            }
        } else if let (ToolMode::Named(name), false) = (&self.tool_mode, content.is_empty()) {
            let name = (self.calls == 0).then(|| name.clone());
            tool_calls.push(ToolCallDelta { index: 0, name, arguments: std::mem::take(&mut content) });
            self.calls = 1;
        }
        Delta { reasoning, content, tool_calls }
    }

    /// The text, with the special tokens that the parsers look for.
    fn text_with_markers(&self, outputs: &[TokenOutput]) -> String {
        let is_marker = |token: &str| {
            [tags::THINK_OPEN, tags::THINK_CLOSE].contains(&token)
                || (self.tool_parser.is_some() && tool_parser::is_marker(token))
        };
        let marker = |output: &TokenOutput| output.special && is_marker(&output.token_text);
        outputs
            .iter()
            .flat_map(|output| [output.text.as_str(), if marker(output) { &output.token_text } else { "" }])
            .collect()
    }
}
