//! The markers that each family puts around its reasoning and its answer.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReasoningFormat {
    pub name: &'static str,
    pub open: &'static str,
    pub close: &'static str,
    /// Where a turn is a series of messages, what begins the next. Reasoning can then come again.
    pub next_message: &'static str,
    /// One of these opens the answer's text, if there are any. The first is the usual one.
    pub answer_open: &'static [&'static str],
    pub answer_close: &'static [&'static str],
}

impl ReasoningFormat {
    pub const fn tags(name: &'static str, open: &'static str, close: &'static str) -> Self {
        Self { name, open, close, next_message: "", answer_open: &[], answer_close: &[] }
    }

    pub fn markup(&self) -> impl Iterator<Item = &'static str> {
        [self.open, self.close, self.next_message].into_iter().chain([self.answer_open, self.answer_close].concat())
    }
}

pub const THINK: ReasoningFormat = ReasoningFormat::tags("think", "<think>", "</think>");

/// The first whose opening marker a template renders is the model's.
pub const FORMATS: &[ReasoningFormat] = &[
    ReasoningFormat {
        next_message: "<|start|>assistant",
        answer_open: &[
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ],
        answer_close: &["<|end|>"],
        ..ReasoningFormat::tags("harmony", "<|channel|>analysis<|message|>", "<|end|>")
    },
    ReasoningFormat {
        next_message: "<|start|>assistant",
        answer_open: &[" to=user<|message|>", "<|message|>"],
        answer_close: &["<|eom|>"],
        ..ReasoningFormat::tags("muse", " to=self<|message|>", "<|eom|>")
    },
    ReasoningFormat {
        next_message: "<|begin|>assistant",
        answer_open: &["<|content|>"],
        answer_close: &["<|end|>"],
        ..ReasoningFormat::tags("solar", "<|think|>", "<|end|>")
    },
    ReasoningFormat {
        next_message: "<|message_model|>",
        answer_open: &["<|content_text|>"],
        answer_close: &["<|end_message|>"],
        ..ReasoningFormat::tags("inkling", "<|content_thinking|>", "<|end_message|>")
    },
    ReasoningFormat {
        answer_open: &["<|open|>response<|sep|>"],
        answer_close: &["<|close|>response<|sep|>", "<|close|>message<|sep|>"],
        ..ReasoningFormat::tags("kimi_k3", "<|open|>think<|sep|>", "<|close|>think<|sep|>")
    },
    ReasoningFormat {
        answer_open: &["<|START_RESPONSE|>", "<|START_TEXT|>"],
        answer_close: &["<|END_RESPONSE|>", "<|END_TEXT|>"],
        ..ReasoningFormat::tags("cohere", "<|START_THINKING|>", "<|END_THINKING|>")
    },
    ReasoningFormat {
        answer_close: &["[END FINAL RESPONSE]"],
        ..ReasoningFormat::tags("apriel", "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]")
    },
    ReasoningFormat::tags("gemma4", "<|channel>thought", "<channel|>"),
    ReasoningFormat::tags("mistral", "[THINK]", "[/THINK]"),
    ReasoningFormat::tags("seed", "<seed:think>", "</seed:think>"),
    ReasoningFormat::tags("minimax_m3", "<mm:think>", "</mm:think>"),
    ReasoningFormat::tags("hunyuan", "<think:opensource>", "</think:opensource>"),
    THINK,
];
