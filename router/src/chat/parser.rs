//! Splits an answer, as it streams, into reasoning, content and tool calls.

use super::reasoning_parser::ReasoningParser;
use super::tool_parser::{self, ToolCallParser};
use super::tools::ToolMode;
use crate::pipeline::TokenOutput;
use crate::text::tags;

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
pub struct ChatParser {
    tool_mode: ToolMode,
    constrained: bool,
    reasoning_parser: Option<ReasoningParser>,
    tool_parser: Option<ToolCallParser>,
    calls: usize,
}

impl ChatParser {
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
