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
    /// Each has a `role`, and a `content` that is a string or a list of `text` and `image_url` parts.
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
}

#[derive(Deserialize, ToSchema)]
struct Tool {
    /// `name`, and perhaps a `description` and a JSON schema of the `parameters`.
    #[schema(value_type = Object)]
    function: Map<String, Value>,
}

/// `auto`, `none`, `required`, or a tool's name.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "`tool_choice` must be auto, none, required, a name, or {\"function\": {\"name\": …}}")]
#[schema(as = ToolChoice)]
enum ToolChoiceField {
    Word(String),
    Named { function: FunctionName },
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
        }
    }
}

impl ChatPrompt {
    pub fn translate(self) -> Result<ChatRequest, Error> {
        let tools = self.tools.into_iter().flatten().map(|tool| chat::Tool::from_function(tool.function));
        Ok(ChatRequest {
            messages: self.messages.into_iter().map(messages::read).collect::<Result<_, _>>()?,
            tools: tools.collect::<Result<_, _>>()?,
            tool_choice: self.tool_choice.map(ToolChoice::from).unwrap_or_default(),
            parallel_tool_calls: self.parallel_tool_calls,
            reasoning: Reasoning { effort: self.reasoning_effort, ..Reasoning::default() },
            template: TemplateOptions {
                variables: self.chat_template_kwargs.unwrap_or_default(),
                add_generation_prompt: self.add_generation_prompt,
                continue_final_message: self.continue_final_message,
                tool_prompt: self.tool_prompt,
            },
            ..ChatRequest::default()
        })
    }
}
