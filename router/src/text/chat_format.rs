//! How a model chats: what its template needs, and how it marks its reasoning and its tool calls.

use std::sync::Arc;

use serde_json::Value;

use super::conversation::Adaptation;
use super::probe::{self, Probe, ThinkingSwitch};
use super::reasoning::{self, ReasoningFormat, Start, THINK};
use super::response_template::{CallField, ResponseTemplate};
use super::template::ChatTemplate;
use super::tool_calls::formats::{self, ARGUMENTS_ONLY, HERMES, JSON_LIST};
use super::tool_calls::syntax::{Syntax, ToolFormat};
use super::tool_calls::{CallEvent, ToolCallParser};
use crate::config::ParserFlags;
use crate::types::{CallMode, Conversation, Error, Function, Problem};

/// vLLM's names for parsers: the format here, and its variant if the template shows none.
const TOOL_ALIASES: [(&str, &str, usize); 20] = [
    ("llama3_json", "llama3", 0),
    ("llama4_json", "llama3", 0),
    ("llama4_pythonic", "pythonic", 3),
    ("olmo3", "pythonic", 1),
    ("lfm2", "pythonic", 0),
    ("qwen3_coder", "qwen_xml", 0),
    ("qwen3_xml", "qwen_xml", 0),
    ("glm45", "glm", 0),
    ("glm47", "glm", 0),
    ("openai", "harmony", 0),
    ("deepseek_v3", "deepseek", 1),
    ("deepseek_v31", "deepseek", 0),
    ("deepseek_v32", "dsml", 0),
    ("deepseek_v4", "dsml", 1),
    ("kimi_k2", "kimi", 0),
    ("minimax_m2", "minimax", 0),
    ("seed_oss", "seed", 0),
    ("granite", "json", 3),
    ("granite4", "hermes", 0),
    ("phi4_mini_json", "json", 4),
];
const REASONING_ALIASES: [(&str, &str); 10] = [
    ("deepseek_r1", "think"),
    ("deepseek_v3", "think"),
    ("qwen3", "think"),
    ("glm45", "think"),
    ("kimi_k2", "think"),
    ("minimax_m2", "think"),
    ("nemotron_v3", "think"),
    ("olmo3", "think"),
    ("openai_gptoss", "harmony"),
    ("seed_oss", "seed"),
];

pub struct ChatFormat {
    /// For conversations without tools, and with.
    adaptations: [Adaptation; 2],
    switch: Option<ThinkingSwitch>,
    /// Whether the template renders with a `reasoning_effort` of `none`.
    takes_no_effort: bool,
    /// `None` if nothing shows that the model reasons. `<think>` is read all the same.
    pub reasoning: Option<ReasoningFormat>,
    /// `None` if the template shows calls in no known syntax, or not at all.
    tool_calls: Option<(&'static ToolFormat, Syntax)>,
    /// The checkpoint's own description of its calls, unless `tool_calls` reads the same.
    pub declared_calls: Option<Arc<CallField>>,
    /// Why the checkpoint's `response_template` is not used, if so.
    pub warning: Option<String>,
}

/// How one prompt's answers begin.
#[derive(Clone, Copy)]
pub struct Opening {
    pub format: ReasoningFormat,
    pub start: Start,
    /// The most tokens of reasoning.
    pub budget: Option<usize>,
}

impl ChatFormat {
    pub fn new(template: &ChatTemplate, declared: Option<&str>, flags: &ParserFlags) -> Result<Self, Problem> {
        let [plain, with_tools] = [false, true].map(|with_tools| Probe::new(template, with_tools));
        let declared = declared.map(ResponseTemplate::new).transpose();
        let warning = declared.as_ref().err().map(|cause| format!("The response_template is not used: {cause}"));
        let ResponseTemplate { reasoning: declared_reasoning, calls } = declared.ok().flatten().unwrap_or_default();

        let sample = with_tools.generated_call().unwrap_or_default();
        let functions: Arc<[Function]> =
            [Function { name: probe::FUNCTION.into(), parameters: probe::parameters(), strict: false }].into();
        let read_with = |format: &'static ToolFormat| {
            let reads = |&&syntax: &&Syntax| {
                let mut parser = ToolCallParser::new(functions.clone(), &[syntax], false);
                // A call that is whole only with the last piece has matched no head, and so not this syntax.
                let (head, rest) = sample.split_at(sample.find(probe::ARGUMENT.1).unwrap_or(0));
                let begun = parser.push(head);
                begun.contains(&CallEvent::Start(probe::FUNCTION.into()))
                    && is_probe_call([begun, parser.push(rest), parser.finish(false)].concat())
            };
            format.variants.iter().find(reads).map(|&syntax| (format, syntax))
        };
        let tool_calls = match &flags.tool_calls {
            Some(name) => {
                let (format, variant) = named_tool_format(name)?;
                read_with(format).or(Some((format, format.variants[variant])))
            }
            None => formats::FORMATS.iter().find_map(read_with),
        };
        let agrees = |field: &CallField| tool_calls.is_some() && is_probe_call(field.parse(&sample, &functions));
        let declared_calls = calls.filter(|field| flags.tool_calls.is_none() && !agrees(field)).map(Arc::new);

        let samples = [plain.reasoning_samples(), with_tools.reasoning_samples()].concat();
        let known = |is_it: &dyn Fn(&ReasoningFormat) -> bool| reasoning::FORMATS.iter().copied().find(is_it);
        let shows = |marker: &&str| samples.iter().any(|sample| sample.contains(marker));
        let is_shown = |format: &ReasoningFormat| {
            shows(&format.open) && (format.answer_open.is_empty() || format.answer_open.iter().any(shows))
        };
        // Some of Gemma 4's templates never write reasoning, though all of its models can.
        let reasoning = match (&flags.reasoning, declared_reasoning) {
            (Some(name), _) => Some(named_reasoning_format(name)?),
            (None, Some(own)) => {
                known(&|format| (format.open.trim(), format.close) == (own.open, own.close)).or(Some(own))
            }
            (None, None) => known(&is_shown).or_else(|| {
                known(&|format| {
                    format.name == "gemma4" && tool_calls.is_some_and(|(tools, _)| tools.name == format.name)
                })
            }),
        };
        Ok(Self {
            adaptations: [plain.adaptation, with_tools.adaptation],
            switch: plain.thinking_switch(),
            takes_no_effort: plain.with("reasoning_effort", "none".into()).render(&[probe::say("user", "?")]).is_some(),
            reasoning,
            tool_calls,
            declared_calls,
            warning,
        })
    }

    pub fn tool_call_parser(&self) -> Option<&'static str> {
        self.declared_calls.as_ref().map(|_| "response_template").or(self.tool_calls.map(|(format, _)| format.name))
    }

    pub fn reasoning_parser(&self) -> Option<&'static str> {
        self.reasoning.map(|format| format.name)
    }

    /// The model's own.
    pub fn syntax(&self) -> Option<Syntax> {
        self.tool_calls.map(|(_, syntax)| syntax)
    }

    /// The one that a grammar has the model write.
    pub fn forced_syntax(&self, mode: &CallMode) -> Syntax {
        match mode {
            // The model is free not to call, so it has to be able to call as the prompt asks.
            CallMode::Or(_) if self.adaptations[1].tools_as_text => HERMES,
            CallMode::Named => self.syntax().unwrap_or(ARGUMENTS_ONLY),
            _ => self.syntax().unwrap_or(JSON_LIST),
        }
    }

    /// All that the parsers look for, in one text.
    pub fn markup(&self, with_tools: bool) -> String {
        let mut markup: String = self.reasoning.iter().chain([&THINK]).flat_map(ReasoningFormat::markup).collect();
        if with_tools {
            markup.extend(self.accepted_syntaxes().iter().flat_map(Syntax::markup));
            markup.extend(self.declared_calls.as_deref().map(CallField::markup));
        }
        markup
    }

    /// Those in which the model can be expected to call: its own, and the one that the prompt asks for.
    pub fn expected_syntaxes(&self) -> Vec<Syntax> {
        let asked = (self.adaptations[1].tools_as_text || self.tool_calls.is_none()).then_some(HERMES);
        self.syntax().into_iter().chain(asked.filter(|&asked| self.syntax() != Some(asked))).collect()
    }

    /// Those that are read in a free answer, by priority.
    pub fn accepted_syntaxes(&self) -> Vec<Syntax> {
        let others: Vec<_> = match self.tool_calls {
            Some((format, _)) => format.variants.to_vec(),
            None => {
                formats::common().chain(formats::FORMATS.iter().flat_map(|format| format.variants).copied()).collect()
            }
        };
        let mut unique = Vec::new();
        for syntax in self.syntax().into_iter().chain(others).chain(formats::common()) {
            // One that starts with a bare name would hold back ordinary words.
            let is_marked = !syntax.open.is_empty() || !syntax.heads[0].starts_with('$');
            if !unique.contains(&syntax) && (is_marked || self.tool_calls.is_some()) {
                unique.push(syntax);
            }
        }
        unique
    }

    /// Sets the template's variables and arranges the messages. The result has yet to spell each of them.
    pub fn adapt(&self, chat: &mut Conversation, template: &ChatTemplate) -> Result<Adaptation, Error> {
        let with_tools = !chat.tools.is_empty();
        let mut roles: Vec<_> = chat.messages.iter().filter_map(|message| message["role"].as_str()).collect();
        roles.retain(|role| !["system", "developer", "user", "assistant", "tool"].contains(role));
        roles.sort_unstable();
        roles.dedup();
        if let Some(role) = roles.iter().find(|role| Probe::drops_role(template, with_tools, role)) {
            return Err(Error::Template(format!("the chat template leaves out messages with the role {role:.40?}")));
        }
        if let (Some(enabled), Some(ThinkingSwitch { variable, on, off })) = (self.thinks(chat), &self.switch) {
            chat.variables.entry(*variable).or_insert_with(|| if enabled { on.clone() } else { off.clone() });
        }
        if let Some(effort) = chat.reasoning.effort.clone().filter(|effort| effort != "none" || self.takes_no_effort) {
            chat.variables.entry("reasoning_effort").or_insert(effort.into());
        }
        let adaptation = self.adaptations[usize::from(with_tools)];
        if Probe::drops_documents(template, adaptation, chat) {
            return Err(Error::Template("the chat template leaves out `documents`; put them in a message".into()));
        }
        adaptation.arrange(chat);
        Ok(adaptation)
    }

    /// Whether the request turns thinking on or off.
    pub fn thinks(&self, chat: &Conversation) -> Option<bool> {
        let variable = ["enable_thinking", "thinking"].iter().find_map(|name| chat.variables.get(*name)?.as_bool());
        variable.or(chat.reasoning.is_enabled())
    }

    /// Where the rendered `prompt` leaves the model. Under a `constrained` answer, only a model that is known to
    /// reason may open its reasoning: for any other, what the grammar has it write is the answer.
    pub fn opening(&self, request: &OpeningRequest, prompt: &str, constrained: bool) -> Opening {
        let (end, own) = (prompt.trim_end(), self.reasoning.unwrap_or(THINK));
        let is_open = |format: &ReasoningFormat| match &request.continued {
            Some(text) => text.trim_start().starts_with(format.open.trim()) && !text.contains(format.close),
            None => end.ends_with(format.open.trim()),
        };
        let opened = [own, THINK].into_iter().find(is_open);
        let has_text = request.continued.as_ref().is_some_and(|text| !text.trim().is_empty());
        let can_reason = !end.ends_with(own.close) && request.thinks.unwrap_or(self.reasoning.is_some());
        let start = match opened {
            Some(_) => Start::InReasoning,
            None if has_text || own.answer_open.iter().any(|marker| end.ends_with(marker)) => Start::InAnswer,
            None if can_reason || !constrained => Start::BeforeReasoning,
            None => Start::BeforeAnswer,
        };
        // Where the template has no way to turn thinking off, the reasoning is closed as soon as it opens.
        let must_close =
            request.turned_off && (opened.is_some() || (self.switch.is_none() && self.reasoning.is_some()));
        Opening { format: opened.unwrap_or(own), start, budget: if must_close { Some(0) } else { request.budget } }
    }

    /// What `opening` needs of a conversation, which rendering uses up.
    pub fn opening_request(&self, chat: &Conversation) -> OpeningRequest {
        let last = chat.messages.last().filter(|_| chat.continued).map(|message| &message["content"]);
        let text = |content: &Value| content.as_str().or(content[0]["text"].as_str()).unwrap_or_default().to_owned();
        let thinks = self.thinks(chat);
        OpeningRequest {
            thinks,
            turned_off: thinks == Some(false) && chat.reasoning.is_enabled() == Some(false),
            budget: chat.reasoning.budget.and_then(|tokens| tokens.try_into().ok()),
            continued: last.map(text),
        }
    }
}

pub struct OpeningRequest {
    thinks: Option<bool>,
    /// By the API's own field, and not by a template's variable.
    turned_off: bool,
    budget: Option<usize>,
    /// The text of a final message that is continued.
    continued: Option<String>,
}

/// Whether the first call is the probe's.
fn is_probe_call(events: Vec<CallEvent>) -> bool {
    let call = events.iter().skip_while(|event| !matches!(event, CallEvent::Start(_))).skip(1);
    let pieces = call.map_while(|event| if let CallEvent::Arguments(text) = event { Some(&**text) } else { None });
    serde_json::from_str::<Value>(&pieces.collect::<String>())
        .is_ok_and(|arguments| arguments[probe::ARGUMENT.0] == probe::ARGUMENT.1)
}

fn named_tool_format(given: &str) -> Result<(&'static ToolFormat, usize), Problem> {
    let alias = TOOL_ALIASES.iter().find(|(alias, ..)| *alias == given);
    let (name, variant) = alias.map_or((given, 0), |&(_, name, variant)| (name, variant));
    let format = formats::FORMATS.iter().find(|format| format.name == name);
    let format = format
        .ok_or_else(|| unknown("--tool-call-parser", given, formats::FORMATS.iter().map(|format| format.name)))?;
    Ok((format, variant))
}

fn named_reasoning_format(given: &str) -> Result<ReasoningFormat, Problem> {
    let name = REASONING_ALIASES.iter().find(|(alias, _)| *alias == given).map_or(given, |(_, name)| name);
    let format = reasoning::FORMATS.iter().find(|format| format.name == name).copied();
    format.ok_or_else(|| unknown("--reasoning-parser", given, reasoning::FORMATS.iter().map(|format| format.name)))
}

fn unknown<'a>(flag: &str, given: &str, known: impl Iterator<Item = &'a str>) -> Problem {
    let known = known.collect::<Vec<_>>().join(", ");
    Problem::new(
        format!("{flag} {given} is unknown"),
        format!("Leave it out to have the format found, or give one of {known}"),
    )
}
