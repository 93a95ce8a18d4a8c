//! The part of a chat body that decides the prompt: messages and tools.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::chat::{ToolChoice, ToolMode, normalize_function, normalize_message, resolve_tool_choice};
use crate::config::Limits;
use crate::types::{Conversation, Error, Grammar, ValidationError};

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
    /// With the grammar of a call that is forced.
    pub fn translate(self, limits: &Limits) -> Result<(Conversation, ToolMode, Option<Grammar>), Error> {
        limits.messages.check("the number of `messages`", self.messages.len())?;
        let tools = self.tools.unwrap_or_default();
        limits.tools.check("the number of `tools`", tools.len())?;
        let functions =
            tools.into_iter().map(|tool| normalize_function(tool.function)).collect::<Result<Vec<_>, _>>()?;
        let choice = self.tool_choice.map_or(ToolChoice::Auto, ToolChoice::from);
        let (tool_mode, grammar) = resolve_tool_choice(&functions, choice, self.parallel_tool_calls != Some(false))?;
        let offered = functions.into_iter().filter(|_| !matches!(tool_mode, ToolMode::None));

        let messages: Vec<_> = self.messages.into_iter().map(normalize_message).collect::<Result<_, _>>()?;
        let last = messages.last().ok_or_else(|| ValidationError::parameter("messages", "at least one message", 0))?;
        if self.continue_final_message == Some(true) && self.add_generation_prompt == Some(true) {
            return Err(ValidationError::incompatible("`continue_final_message`", "`add_generation_prompt`").into());
        }
        let unfinished = last["role"] == "assistant" && !last.contains_key("tool_calls");
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        variables.extend(self.add_generation_prompt.map(|add| ("add_generation_prompt".into(), add.into())));
        let conversation = Conversation {
            continued: self.continue_final_message.unwrap_or(unfinished && self.add_generation_prompt.is_none()),
            messages,
            tools: offered.map(|function| json!({"type": "function", "function": function})).collect(),
            tool_prompt: self.tool_prompt,
            variables,
        };
        Ok((conversation, tool_mode, grammar))
    }
}
