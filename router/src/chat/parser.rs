//! Splits an answer, as it streams, into reasoning, content and tool calls.

use super::reasoning_parser::ReasoningSplitter;
use super::tool_parser::{self, CallFinder};
use super::tools::Calling;
use crate::pipeline::Piece;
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
    calling: Calling,
    constrained: bool,
    splitter: Option<ReasoningSplitter>,
    finder: Option<CallFinder>,
    calls: usize,
}

impl ChatParser {
    /// `in_reasoning` if the prompt has opened the reasoning, and `constrained` if the answer follows a grammar.
    pub fn new(calling: Calling, in_reasoning: bool, constrained: bool) -> Self {
        // What a grammar has the model write is the answer, whatever it looks like.
        let splitter = (in_reasoning || !constrained).then(|| ReasoningSplitter::new(in_reasoning));
        let finder =
            if let Calling::Found { names, .. } = &calling { Some(CallFinder::new(names.clone())) } else { None };
        Self { calling, constrained, splitter, finder, calls: 0 }
    }

    pub fn has_tool_calls(&self) -> bool {
        self.calls > 0
    }

    pub fn push(&mut self, pieces: &[Piece]) -> Delta {
        let last = pieces.last().is_some_and(|piece| piece.summary.is_some());
        let text = self.text_with_markers(pieces);
        let (reasoning, mut content) = match &mut self.splitter {
            Some(splitter) => splitter.push(&text, last),
            None => (String::new(), text),
        };

        let mut tool_calls = Vec::new();
        if let (Calling::Found { several, .. }, Some(finder)) = (&self.calling, &mut self.finder) {
            let found;
            (content, found) = finder.push(&content, last);
            if self.constrained {
                content.clear(); // a forced call that its token limit cut short
            }
            for call in found.into_iter().take(if *several { usize::MAX } else { 1 - self.calls }) {
                tool_calls.push(ToolCallDelta { index: self.calls, name: Some(call.name), arguments: call.arguments });
                self.calls += 1;
            }
        } else if let (Calling::Named(name), false) = (&self.calling, content.is_empty()) {
            let name = (self.calls == 0).then(|| name.clone());
            tool_calls.push(ToolCallDelta { index: 0, name, arguments: std::mem::take(&mut content) });
            self.calls = 1;
        }
        Delta { reasoning, content, tool_calls }
    }

    /// The text, with the special tokens that the parsers look for.
    fn text_with_markers(&self, pieces: &[Piece]) -> String {
        let is_marker = |token: &str| {
            [tags::OPEN, tags::CLOSE].contains(&token) || (self.finder.is_some() && tool_parser::is_marker(token))
        };
        let marker = |piece: &Piece| piece.special && is_marker(&piece.token_text);
        pieces
            .iter()
            .flat_map(|piece| [piece.text.as_str(), if marker(piece) { &piece.token_text } else { "" }])
            .collect()
    }
}
