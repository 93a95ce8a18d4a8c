//! Turns an answer's tokens into events as they come.

use std::sync::Arc;

use rand::distr::{Alphanumeric, SampleString};

use super::events::{Event, Finish, StopReason, TokenLogprob, Usage};
use crate::pipeline::{TokenOutput, TokenizedPrompt};
use crate::text::conversation::CALL_ID_LENGTH;
use crate::text::tool_calls::{CallEvent, ToolCallParser};
use crate::text::{DeclaredCallParser, Tokenizer};
use crate::types::{CallMode, FinishReason, JsonScanner, RequestStats, ToolCalls};

/// How the answers to one request are read.
#[derive(Clone)]
pub struct ParserConfig {
    /// `None` if the answer is only text.
    pub(super) calls: Option<ToolCalls>,
    pub(super) logprobs: bool,
}

impl ParserConfig {
    pub fn parser(&self, prompt: &TokenizedPrompt) -> ChatParser {
        let (format, tokenizer) = (&prompt.tokenizer.chat, prompt.tokenizer.clone());
        let (tool_parser, declared_parser) = match &self.calls {
            None => (None, None),
            Some(ToolCalls { functions, mode: CallMode::Auto, .. }) => (
                Some(ToolCallParser::new(functions.clone(), &format.accepted_syntaxes(), false)),
                format.declared_calls.clone().map(|field| DeclaredCallParser::new(field, functions.clone())),
            ),
            Some(ToolCalls { functions, mode, .. }) => {
                (Some(ToolCallParser::new(functions.clone(), &[format.forced_syntax(mode)], true)), None)
            }
        };
        ChatParser {
            config: self.clone(),
            tokenizer,
            tool_parser,
            declared_parser,
            calls: 0,
            ending: Ending::default(),
        }
    }

    pub fn may_call(&self) -> bool {
        self.calls.is_some()
    }
}

/// For one answer.
pub struct ChatParser {
    config: ParserConfig,
    tokenizer: Arc<Tokenizer>,
    tool_parser: Option<ToolCallParser>,
    /// Reads first, and passes on what is text to it.
    declared_parser: Option<DeclaredCallParser>,
    calls: usize,
    ending: Ending,
}

/// What the calls that have been sent mean for the reason that an answer ends.
#[derive(Default)]
struct Ending {
    has_calls: bool,
    /// Of the last call.
    arguments: JsonScanner,
    is_in_call: bool,
}

impl Ending {
    fn push(&mut self, event: &Event) {
        match event {
            Event::CallStart { .. } => *self = Self { has_calls: true, is_in_call: true, ..Self::default() },
            Event::CallArguments { text, .. } => {
                text.bytes().for_each(|byte| self.is_in_call = self.arguments.push(byte) != 0);
            }
            _ => {}
        }
    }

    fn reason(&self, reason: FinishReason, stop: Option<String>) -> StopReason {
        match (reason, stop) {
            (FinishReason::Length, _) => StopReason::Length,
            (_, Some(stop)) if self.is_in_call || !self.has_calls => StopReason::StopSequence(stop),
            _ if self.has_calls => StopReason::ToolCalls,
            _ => StopReason::EndOfTurn,
        }
    }
}

impl ChatParser {
    pub fn push(&mut self, output: &TokenOutput) -> Vec<Event> {
        let mut events = Vec::from_iter(self.config.logprobs.then(|| self.logprobs(output)));
        events.extend((!output.reasoning.is_empty()).then(|| Event::Reasoning(output.reasoning.clone())));
        for found in self.find_calls(output) {
            events.extend(self.event(found));
        }
        events.iter().for_each(|event| self.ending.push(event));
        events.extend(output.stats.clone().map(|stats| self.finish(stats, output.stop.clone())));
        events
    }

    fn logprobs(&self, TokenOutput { token, token_text, .. }: &TokenOutput) -> Event {
        let tokenizer = &self.tokenizer;
        let entry = |id, text, logprob| TokenLogprob { id, text, bytes: tokenizer.own_bytes(id), logprob };
        Event::Token {
            chosen: entry(token.id, token_text.clone(), token.logprob),
            top: token.top.iter().map(|top| entry(top.id, tokenizer.token_text(top.id), top.logprob)).collect(),
        }
    }

    fn find_calls(&mut self, output: &TokenOutput) -> Vec<CallEvent> {
        let Some(parser) = &mut self.tool_parser else { return vec![CallEvent::Text(output.answer.clone())] };
        let declared = self.declared_parser.as_mut();
        let mut found =
            parser.push(&declared.map_or_else(|| output.answer.clone(), |first| first.push(&output.answer)));
        let Some(stats) = &output.stats else { return found };
        let end = if output.special { &output.token_text } else { "" };
        let mut rest = self.declared_parser.as_mut().map(|first| first.finish(end)).unwrap_or_default();
        if let Some(CallEvent::Text(text)) = rest.first() {
            found.extend(parser.push(text));
            rest.remove(0);
        }
        [found, parser.finish(stats.reason != FinishReason::EosToken), rest].concat()
    }

    fn event(&mut self, found: CallEvent) -> Option<Event> {
        let calls = self.config.calls.as_ref();
        self.calls += usize::from(matches!(found, CallEvent::Start(_)));
        let index = self.calls.saturating_sub(1);
        match found {
            // Where a call is forced, text is the start of one that a limit has cut off.
            CallEvent::Text(_)
                if calls.is_some_and(|calls| matches!(calls.mode, CallMode::Required | CallMode::Named)) =>
            {
                None
            }
            CallEvent::Text(text) => (!text.is_empty()).then_some(Event::Text(text)),
            _ if index > 0 && calls.is_some_and(|calls| !calls.parallel) => None,
            CallEvent::Start(name) => {
                Some(Event::CallStart { index, id: Alphanumeric.sample_string(&mut rand::rng(), CALL_ID_LENGTH), name })
            }
            CallEvent::Arguments(text) => Some(Event::CallArguments { index, text }),
            CallEvent::End => Some(Event::CallEnd),
        }
    }

    fn finish(&self, stats: RequestStats, stop: Option<String>) -> Event {
        let reason = self.ending.reason(stats.reason, stop);
        let usage = Usage {
            prompt_tokens: stats.prompt_tokens,
            cached_tokens: stats.cached_tokens,
            completion_tokens: stats.generated_tokens,
            reasoning_tokens: stats.reasoning_tokens,
        };
        Event::Finish(Finish { reason, usage, stats })
    }
}

#[cfg(test)]
mod tests {
    use super::{Ending, Event, FinishReason, StopReason};

    #[test]
    fn a_stop_string_is_the_reason_unless_the_calls_are_whole() {
        let mut ending = Ending::default();
        let mut after = |event| {
            ending.push(&event);
            ending.reason(FinishReason::StopSequence, Some("sl".into()))
        };
        let start = || Event::CallStart { index: 0, id: "a".into(), name: "b".into() };
        let arguments = |text: &str| Event::CallArguments { index: 0, text: text.into() };
        let stopped = StopReason::StopSequence("sl".into());
        assert_eq!(after(start()), stopped);
        assert_eq!(after(arguments(r#"{"city": "}O"#)), stopped);
        assert_eq!(after(arguments(r#""}"#)), StopReason::ToolCalls);
        assert_eq!(after(start()), stopped);
    }
}
