//! The part of a chat body that decides the prompt: messages and tools.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::messages;
use crate::chat::{self, ChatRequest, Reasoning, TemplateOptions, ToolChoice};
use crate::types::Error;

#[derive(Deserialize, ToSchema)]
#[schema(as = Talk)]
pub struct ChatPrompt {
    /// Each has a `role`, and a `content` that is a string or a list of `text`, `image_url` and `video_url` parts.
    #[schema(value_type = Vec<Object>, example = json!([{"role": "user", "content": "Why is the sky blue?"}]))]
    messages: Vec<Map<String, Value>>,
    /// More variables for the template, such as `enable_thinking`.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    add_generation_prompt: Option<bool>,
    /// By default, a final assistant message is continued.
    continue_final_message: Option<bool>,
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoiceField>,
    parallel_tool_calls: Option<bool>,
    /// Added to the last user message if there are tools.
    tool_prompt: Option<String>,
    /// `none` turns thinking off. Any other value turns it on, and reaches the template.
    reasoning_effort: Option<String>,
    /// The most tokens of reasoning, after which the model has to answer. -1 is no limit.
    #[serde(alias = "thinking_budget")]
    thinking_token_budget: Option<i64>,
    /// OpenRouter's form of the same.
    reasoning: Option<ReasoningField>,
    /// Anthropic's form, which litellm passes on.
    thinking: Option<ThinkingField>,
    /// Refused if the template does not show them.
    #[schema(value_type = Option<Vec<Object>>)]
    documents: Option<Vec<Value>>,
}

#[derive(Default, Deserialize, ToSchema)]
struct ReasoningField {
    enabled: Option<bool>,
    effort: Option<String>,
    max_tokens: Option<i64>,
    /// With `true`, the reasoning is left out of the response.
    exclude: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct ThinkingField {
    /// `disabled` turns thinking off, and any other on.
    r#type: String,
    budget_tokens: Option<i64>,
}

#[derive(Deserialize, ToSchema)]
struct Tool {
    /// `name`, and perhaps a `description` and a JSON schema of the `parameters`.
    #[schema(value_type = Object)]
    function: Map<String, Value>,
}

/// `auto`, `none`, `required`, or a tool's name.
#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "`tool_choice` must be auto, none, required, a name, allowed_tools, or {\"function\": {\"name\": …}}"
)]
#[schema(as = ToolChoice)]
enum ToolChoiceField {
    Word(String),
    Named { function: FunctionName },
    Allowed { allowed_tools: AllowedTools },
}

#[derive(Deserialize, ToSchema)]
struct AllowedTools {
    mode: AllowedMode,
    tools: Vec<AllowedTool>,
}

#[derive(Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "snake_case")]
enum AllowedMode {
    Auto,
    Required,
}

#[derive(Deserialize, ToSchema)]
struct AllowedTool {
    function: FunctionName,
}

#[derive(Deserialize, ToSchema)]
struct FunctionName {
    name: String,
}

impl From<ToolChoiceField> for ToolChoice {
    fn from(field: ToolChoiceField) -> Self {
        match field {
            ToolChoiceField::Word(word) => match word.as_str() {
                "none" => Self::None,
                "auto" => Self::Auto,
                "required" => Self::Required,
                _ => Self::Named(word),
            },
            ToolChoiceField::Named { function } => Self::Named(function.name),
            ToolChoiceField::Allowed { allowed_tools: AllowedTools { mode, tools } } => Self::Allowed {
                names: tools.into_iter().map(|tool| tool.function.name).collect(),
                required: mode == AllowedMode::Required,
            },
        }
    }
}

impl ChatPrompt {
    pub fn excludes_reasoning(&self) -> bool {
        self.reasoning.as_ref().is_some_and(|reasoning| reasoning.exclude == Some(true))
    }

    pub fn translate(self) -> Result<ChatRequest, Error> {
        let tools = self.tools.into_iter().flatten().map(|tool| chat::Tool::from_function(tool.function));
        let (ReasoningField { enabled, effort, max_tokens, .. }, thinking) =
            (self.reasoning.unwrap_or_default(), self.thinking);
        let budget =
            self.thinking_token_budget.or(max_tokens).or(thinking.as_ref().and_then(|field| field.budget_tokens));
        let reasoning = Reasoning {
            enabled: enabled.or(thinking.map(|field| field.r#type != "disabled")),
            effort: self.reasoning_effort.or(effort),
            budget: budget.filter(|&tokens| tokens != -1),
        };
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        variables.extend(self.documents.map(|documents| ("documents".into(), documents.into())));
        Ok(ChatRequest {
            messages: self.messages.into_iter().map(messages::read).collect::<Result<_, _>>()?,
            tools: tools.collect::<Result<_, _>>()?,
            tool_choice: self.tool_choice.map(ToolChoice::from).unwrap_or_default(),
            parallel_tool_calls: self.parallel_tool_calls,
            reasoning,
            template: TemplateOptions {
                variables,
                add_generation_prompt: self.add_generation_prompt,
                continue_final_message: self.continue_final_message,
                tool_prompt: self.tool_prompt,
            },
            ..ChatRequest::default()
        })
    }
}
