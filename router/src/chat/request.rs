//! A chat request in no API's spelling, and the pipeline's request that it becomes.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::messages::{Message, Role};
use super::parser::ParserConfig;
use super::tools::{Tool, ToolChoice, ToolMode, resolve_tool_choice};
use crate::pipeline::Generator;
use crate::types::{Conversation, Error, Parameters, Prompt, Request, ValidationError};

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
pub struct Reasoning {
    /// Thinking on or off. By default, as the template has it.
    pub enabled: Option<bool>,
    /// `none`, `minimal`, `low`, `medium`, `high` and so on.
    pub effort: Option<String>,
    /// The most tokens of reasoning, after which the model has to answer.
    #[allow(dead_code)]
    pub budget: Option<i64>,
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
        let (tool_mode, forced) = resolve_tool_choice(&tools, tool_choice, parallel_tool_calls != Some(false))?;
        let offered = tools.into_iter().filter(|_| !matches!(tool_mode, ToolMode::None));

        let last = messages.last().ok_or_else(|| ValidationError::parameter("messages", "at least one message", 0))?;
        let TemplateOptions { mut variables, add_generation_prompt, continue_final_message, tool_prompt } = template;
        if continue_final_message == Some(true) && add_generation_prompt == Some(true) {
            return Err(ValidationError::incompatible("`continue_final_message`", "`add_generation_prompt`").into());
        }
        let unfinished = last.role == Role::Assistant && last.tool_calls.is_empty();
        variables.extend(add_generation_prompt.map(|add| ("add_generation_prompt".into(), add.into())));
        variables.extend(reasoning.enabled.map(|enabled| ("enable_thinking".into(), enabled.into())));
        variables.extend(reasoning.effort.map(|effort| ("reasoning_effort".into(), effort.into())));
        let conversation = Conversation {
            continued: continue_final_message.unwrap_or(unfinished && add_generation_prompt.is_none()),
            messages: messages.into_iter().map(Message::into_template_form).collect(),
            tools: offered.map(|tool| tool.template_form()).collect(),
            tool_prompt,
            variables,
        };

        let mut parameters = generator.preprocessor.validator.with_defaults(parameters);
        if parameters.grammar.is_some() && !matches!(tool_mode, ToolMode::None) {
            return Err(Error::Tool("`tools` cannot be used with `response_format`".into()));
        }
        parameters.grammar = parameters.grammar.or(forced.map(Arc::new));
        let tokenizer = generator.preprocessor.tokenizer.clone();
        let config = ParserConfig { tool_mode, constrained: parameters.grammar.is_some(), logprobs, tokenizer };
        Ok((Request { prompt: Prompt::Chat(conversation), parameters }, config))
    }
}
