//! A chat request in no API's spelling, and the pipeline's request that it becomes.

use std::sync::Arc;

use serde_json::{Map, Value};
use tracing::warn;

use super::messages::{Message, Role};
use super::parser::ParserConfig;
use super::tools::{Tool, ToolChoice, resolve_tool_choice};
use crate::config::JsonSize;
use crate::pipeline::{Generator, count};
use crate::types::{Conversation, Error, Grammar, Parameters, Prompt, Reasoning, Request, ValidationError};

#[derive(Clone, Default)]
pub struct ChatRequest {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// By default, an answer may hold several calls.
    pub parallel_tool_calls: Option<bool>,
    pub reasoning: Reasoning,
    pub template: TemplateOptions,
    /// Whether `Event::Token` is wanted.
    pub logprobs: bool,
    /// Sampling values as the client gave them: `None` is the checkpoint's default, a temperature of 0 is greedy,
    /// and `sample` is not read. `grammar` is the response format.
    pub parameters: Parameters,
}

#[derive(Clone, Default)]
pub struct TemplateOptions {
    /// More variables for the template.
    pub variables: Map<String, Value>,
    pub add_generation_prompt: Option<bool>,
    /// By default, a final assistant message without calls is continued.
    pub continue_final_message: Option<bool>,
    /// Added to the last user message if there are tools.
    pub tool_prompt: Option<String>,
}

impl ChatRequest {
    /// The pipeline's request, and how its answers are read.
    pub fn prepare(self, generator: &Generator) -> Result<(Request, ParserConfig), Error> {
        let Self { messages, tools, tool_choice, parallel_tool_calls, reasoning, template, logprobs, parameters } =
            self;
        let limits = &generator.preprocessor.validator.limits;
        limits.messages.check("the number of `messages`", messages.len())?;
        limits.tools.check("the number of `tools`", tools.len())?;
        // Templates get the arguments of earlier calls as objects.
        let mut arguments = JsonSize::default();
        for call in messages.iter().flat_map(|message| &message.tool_calls) {
            arguments.add(call.arguments.as_bytes(), None, limits);
        }
        arguments.admit(limits)?;
        count("thinking_token_budget", reasoning.budget, 0, None)?;
        let calls =
            resolve_tool_choice(&tools, tool_choice, parallel_tool_calls != Some(false), parameters.grammar.clone())?;
        let offered = tools.into_iter().filter(|_| calls.is_some());

        let last = messages.last().ok_or_else(|| ValidationError::parameter("messages", "at least one message", 0))?;
        let TemplateOptions { mut variables, add_generation_prompt, continue_final_message, tool_prompt } = template;
        if continue_final_message == Some(true) && add_generation_prompt == Some(true) {
            return Err(ValidationError::incompatible("`continue_final_message`", "`add_generation_prompt`").into());
        }
        let unfinished = last.role == Role::Assistant && last.tool_calls.is_empty();
        variables.extend(add_generation_prompt.map(|add| ("add_generation_prompt".into(), add.into())));
        let is_overruled = |name: &str| match name {
            "enable_thinking" | "thinking" => reasoning.is_enabled().is_some(),
            _ => name == "reasoning_effort" && reasoning.effort.is_some(),
        };
        for (name, value) in &generator.preprocessor.validator.template_variables {
            if !is_overruled(name) {
                variables.entry(name).or_insert_with(|| value.clone());
            }
        }
        let conversation = Conversation {
            continued: continue_final_message.unwrap_or(unfinished && add_generation_prompt.is_none()),
            messages: messages.into_iter().map(Message::into_template_form).collect(),
            tools: offered.map(|tool| tool.template_form()).collect(),
            tool_prompt,
            variables,
            reasoning,
        };

        let mut parameters = generator.preprocessor.with_defaults(parameters)?;
        if let Some(calls) = &calls {
            let grammar = Grammar::ToolCalls(calls.clone());
            let is_strict = !grammar.covers_answer() && calls.functions.iter().any(|function| function.strict);
            // SDKs set `strict` on their own, so a request that forces nothing is served without it.
            let obstacle = grammar_obstacle(limits.grammars, &parameters).filter(|_| is_strict);
            if let Some(obstacle) = obstacle {
                warn!("A request's `strict` tools are not constrained, because of {obstacle}");
            }
            let is_needed = grammar.covers_answer() || (is_strict && obstacle.is_none());
            parameters.grammar = is_needed.then(|| Arc::new(grammar));
        }
        let config = ParserConfig { calls, logprobs };
        Ok((Request { prompt: Prompt::Chat(conversation), parameters }, config))
    }
}

/// The setting that rules a grammar out, if any.
fn grammar_obstacle(has_grammars: bool, parameters: &Parameters) -> Option<&'static str> {
    let obstacles = [
        (!has_grammars, "--disable-grammar-support"),
        (parameters.ignore_eos, "`ignore_eos`"),
        (parameters.min_tokens.is_some_and(|tokens| tokens > 0), "`min_tokens`"),
    ];
    obstacles.into_iter().find_map(|(is_set, name)| is_set.then_some(name))
}

#[cfg(test)]
mod tests {
    use super::{Parameters, grammar_obstacle};

    #[test]
    fn strict_gives_way_only_to_what_rules_a_grammar_out() {
        let obstacle = |has_grammars, ignore_eos, tokens| {
            grammar_obstacle(
                has_grammars,
                &Parameters { ignore_eos, min_tokens: Some(tokens), ..Parameters::default() },
            )
        };
        assert_eq!(obstacle(true, false, 0), None);
        assert_eq!(obstacle(false, false, 0), Some("--disable-grammar-support"));
        assert_eq!(obstacle(true, true, 0), Some("`ignore_eos`"));
        assert_eq!(obstacle(true, false, 1), Some("`min_tokens`"));
    }
}
