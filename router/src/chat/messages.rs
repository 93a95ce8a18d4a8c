//! A conversation's messages, in no API's spelling.

use serde_json::{Map, Value, json};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Role {
    System,
    Developer,
    #[default]
    User,
    Assistant,
    /// The result of one call.
    Tool,
    /// One that only some templates know, such as `ipython`.
    Other(String),
}

impl Role {
    pub fn from_name(name: &str) -> Self {
        let known = [Self::System, Self::Developer, Self::User, Self::Assistant, Self::Tool];
        known.into_iter().find(|role| role.name() == name).unwrap_or_else(|| Self::Other(name.into()))
    }

    pub fn name(&self) -> &str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
            Self::Other(name) => name,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(String),
    /// An http, https or data URL.
    Image(String),
    Video(String),
}

/// Why an audio part is refused.
pub const NO_AUDIO: &str = "audio is not supported, even if the model has an audio tower; send text, images or video";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// The text of a JSON object.
    pub arguments: String,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: Role,
    pub content: Vec<Part>,
    /// What the assistant thought before this message.
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    /// The call that a `Role::Tool` message answers.
    pub tool_call_id: Option<String>,
    /// More keys for the template, such as `name`.
    pub extra: Map<String, Value>,
}

impl Message {
    pub(super) fn into_template_form(self) -> Map<String, Value> {
        let part = |part| match part {
            Part::Text(text) => json!({"type": "text", "text": text}),
            Part::Image(url) => json!({"type": "image_url", "image_url": url}),
            Part::Video(url) => json!({"type": "video_url", "video_url": url}),
        };
        let call = |ToolCall { id, name, arguments }| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        let mut message = Map::new();
        message.insert("role".into(), self.role.name().into());
        let content = match &self.content[..] {
            [] => "".into(),
            [Part::Text(text)] => text.as_str().into(),
            _ => self.content.into_iter().map(part).collect(),
        };
        message.insert("content".into(), content);
        message.extend(self.reasoning.map(|text| ("reasoning_content".into(), text.into())));
        message.extend(self.tool_call_id.map(|id| ("tool_call_id".into(), id.into())));
        if !self.tool_calls.is_empty() {
            message.insert("tool_calls".into(), self.tool_calls.into_iter().map(call).collect());
        }
        message.extend(self.extra);
        message
    }
}
