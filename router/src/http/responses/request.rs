//! Translates a body of `/v1/responses` to a chat request.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::input;
use super::output::{Echo, Included, ResponseWriter};
use crate::chat::{ChatRequest, Message, Part, Role, Tool, ToolChoice};
use crate::http::app::AppState;
use crate::http::body::with_path;
use crate::http::dialect::{Object, SharedFields, join_turns, unsupported};
use crate::http::response_store::message_bytes;
use crate::types::{Account, Error, Grammar, ValidationError};

const REFUSED: [(&str, &str); 5] = [
    ("background", "a response is generated while its request is open"),
    ("conversation", "use `previous_response_id`, or send the earlier items"),
    ("prompt", "the server stores no prompts; use `instructions`"),
    ("context_management", "the server does not shorten conversations"),
    ("moderation", "the server has no moderation model"),
];

const NO_HOSTED_TOOLS: &str = "the only type of tool is \"function\", which the client runs";

#[derive(Deserialize, ToSchema)]
pub struct ResponsesRequest {
    /// A user's text, or a list of `message`, `reasoning`, `function_call`, `function_call_output` and
    /// `item_reference` items.
    #[serde(default)]
    #[schema(example = "Why is the sky blue?")]
    input: Value,
    /// The system prompt. A later response does not inherit it.
    instructions: Option<String>,
    /// Continues the conversation of a stored response.
    previous_response_id: Option<String>,
    /// Whether the response is kept for `previous_response_id`. True by default.
    store: Option<bool>,
    /// By default, to the end of the context.
    #[schema(example = 64)]
    max_output_tokens: Option<i64>,
    /// Each has the `type` `function`, a `name`, and perhaps a `description`, `parameters` and `strict`.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Value>>,
    /// `auto`, `none`, `required`, or an object of the type `function` or `allowed_tools`.
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    /// Its `format` has the type `text`, `json_object` or `json_schema`. Its `verbosity` reaches the chat template.
    #[schema(value_type = Option<Object>)]
    text: Option<Map<String, Value>>,
    /// Its `effort` reaches the chat template, and `none` turns thinking off.
    #[schema(value_type = Option<Object>)]
    reasoning: Option<Map<String, Value>>,
    /// The most tokens of reasoning, after which the model has to answer. -1 is no limit.
    thinking_token_budget: Option<i64>,
    /// `message.output_text.logprobs` and `reasoning.encrypted_content` add to the response.
    include: Option<Vec<String>>,
    top_logprobs: Option<i64>,
    /// Only `disabled`.
    truncation: Option<String>,
    /// Given back in the response.
    #[schema(value_type = Option<Object>)]
    metadata: Option<Map<String, Value>>,
    /// The prefix cache needs no options. `prewarm` is refused.
    #[schema(value_type = Option<Object>)]
    prompt_cache_options: Option<Value>,
    #[serde(flatten, deserialize_with = "with_path")]
    pub shared: SharedFields,
}

impl ResponsesRequest {
    pub fn translate(self, app: &Arc<AppState>) -> Result<(ChatRequest, ResponseWriter), Error> {
        if self.truncation.is_some_and(|truncation| truncation != "disabled") {
            return Err(unsupported("truncation", "the server does not shorten conversations").into());
        }
        if self.prompt_cache_options.is_some_and(|options| options["prewarm"] == true) {
            return Err(unsupported("prompt_cache_options.prewarm", "set `max_output_tokens` to 1 instead").into());
        }
        let mut text = self.text.unwrap_or_default();
        let format = text.entry("format").or_insert(Value::Null);
        if format.is_null() {
            *format = json!({"type": "text"});
        }
        let echo = Echo {
            model: self.shared.model(app)?.name,
            instructions: self.instructions,
            previous_response_id: self.previous_response_id,
            store: self.store != Some(false) && app.responses.is_enabled(),
            max_output_tokens: self.max_output_tokens,
            temperature: self.shared.temperature,
            top_p: self.shared.top_p,
            top_logprobs: self.top_logprobs,
            tools: self.tools.unwrap_or_default(),
            tool_choice: self.tool_choice.unwrap_or_else(|| "auto".into()),
            parallel_tool_calls: self.parallel_tool_calls != Some(false),
            text,
            reasoning: self.reasoning,
            truncation: "disabled",
            metadata: self.metadata.unwrap_or_default(),
        };
        let includes = |name| self.include.iter().flatten().any(|included| included == name);
        let included = Included {
            logprobs: includes("message.output_text.logprobs") || self.top_logprobs.is_some_and(|count| count > 0),
            encoded_reasoning: includes("reasoning.encrypted_content"),
        };

        let mut request = self.shared.translate(app, &REFUSED)?;
        request.parameters.max_new_tokens = self.max_output_tokens;
        (request.logprobs, request.parameters.top_n_tokens) = (included.logprobs, self.top_logprobs);
        request.reasoning.budget = self.thinking_token_budget.filter(|&tokens| tokens != -1);
        request.parallel_tool_calls = self.parallel_tool_calls;
        request.tools =
            Object::list("tools", echo.tools.clone().into())?.into_iter().map(tool).collect::<Result<_, _>>()?;
        request.tool_choice = tool_choice(echo.tool_choice.clone())?;
        read_text(Object::new("text", echo.text.clone().into())?, &mut request)?;

        let earlier = echo.previous_response_id.as_deref().map(|id| app.responses.conversation(id)).transpose()?;
        let (earlier, input) = (earlier.unwrap_or_default(), input::read(self.input, app)?);
        Account::current().add_input(earlier.iter().flat_map(|turn| turn.items()).map(message_bytes).sum())?;
        let instructions = echo.instructions.iter().filter(|text| !text.is_empty());
        let instructions = instructions.map(|text| Message {
            role: Role::System,
            content: vec![Part::Text(text.clone())],
            ..Message::default()
        });
        let items = earlier.iter().flat_map(|turn| turn.items()).chain(&input).cloned();
        request.messages = join_turns(instructions.chain(items), &[Role::Assistant]);
        // In this API a final assistant message is history, and never the start of the answer.
        request.template.continue_final_message = Some(false);
        read_reasoning(Object::new("reasoning", echo.reasoning.clone().unwrap_or_default().into())?, &mut request)?;
        Ok((request, ResponseWriter::new(app.clone(), echo, included, earlier, input)))
    }
}

fn tool(mut tool: Object) -> Result<Tool, Error> {
    if tool.kind() != "function" {
        return Err(tool.unsupported_kind(NO_HOSTED_TOOLS).into());
    }
    if tool.optional::<Vec<String>>("allowed_callers")?.is_some_and(|callers| !callers.contains(&"direct".into())) {
        return Err(tool.unsupported("allowed_callers", "the model calls every tool directly").into());
    }
    let parameters = tool.optional::<Map<_, _>>("parameters")?.map(Value::Object);
    Tool::new(tool.required("name")?, tool.optional("description")?, parameters, tool.optional("strict")? == Some(true))
}

fn tool_choice(choice: Value) -> Result<ToolChoice, ValidationError> {
    let mode = |word: &str| match word {
        "auto" => Ok(ToolChoice::Auto),
        "none" => Ok(ToolChoice::None),
        "required" => Ok(ToolChoice::Required),
        _ => Err(ValidationError::parameter("tool_choice", "auto, none, required or an object", format!("{word:.40}"))),
    };
    let name = |mut function: Object| match function.kind().as_str() {
        "function" => function.required::<String>("name"),
        _ => Err(function.unsupported_kind(NO_HOSTED_TOOLS)),
    };
    if let Some(word) = choice.as_str() {
        return mode(word);
    }
    let mut choice = Object::new("tool_choice", choice)?;
    if choice.kind() != "allowed_tools" {
        return name(choice).map(ToolChoice::Named);
    }
    let names = choice.children("tools")?.into_iter().map(name).collect::<Result<_, _>>()?;
    match choice.required::<String>("mode")?.as_str() {
        "auto" => Ok(ToolChoice::Allowed { names, required: false }),
        "required" => Ok(ToolChoice::Allowed { names, required: true }),
        _ => Err(choice.must_be("mode", "auto or required")),
    }
}

fn read_text(mut text: Object, request: &mut ChatRequest) -> Result<(), ValidationError> {
    let verbosity = text.optional::<String>("verbosity")?;
    request.template.variables.extend(verbosity.map(|verbosity| ("verbosity".into(), verbosity.into())));
    let mut format = text.child("format")?;
    let (schema, strict) = match format.kind().as_str() {
        "text" => return Ok(()),
        "json_object" => (json!({"type": "object"}), false),
        "json_schema" => (Value::Object(format.required("schema")?), format.optional("strict")? == Some(true)),
        _ => return Err(format.unsupported_kind("use text, json_object or json_schema")),
    };
    request.parameters.grammar = Some(Arc::new(Grammar::Schema { schema, strict }));
    Ok(())
}

fn read_reasoning(mut reasoning: Object, request: &mut ChatRequest) -> Result<(), ValidationError> {
    if reasoning.optional::<String>("mode")?.is_some_and(|mode| mode != "standard") {
        return Err(reasoning.must_be("mode", "standard"));
    }
    if !reasoning.get("experimental")["persistent"].is_null() {
        return Err(reasoning.unsupported("experimental.persistent", "reasoning ends with its response"));
    }
    if reasoning.get("context") == "current_turn" {
        let turn = request.messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
        request.messages[..turn].iter_mut().for_each(|message| message.reasoning = None);
    }
    request.reasoning.effort = reasoning.optional("effort")?;
    Ok(())
}
