//! Learns what a chat template can do by rendering small conversations, and looking for their words in the result.

use serde_json::{Map, Value, json};

use super::conversation::{Adaptation, ArgumentsForm, IdForm, ReasoningForm, TextWithCalls, into_parts};
use super::template::ChatTemplate;
use crate::types::Conversation;

pub const QUESTION: &str = "Probe question";
pub const FUNCTION: &str = "probe_function";
pub const ARGUMENT: (&str, &str) = ("probe_key", "Probe value");
const ANSWER: &str = "Probe answer";
const OTHER: &str = "Probe other";
const RESULT: &str = "Probe result";
const THOUGHT: &str = "Probe thought";
const SHORT_ID: &str = "probe0001";

/// A variable that turns thinking on and off.
#[derive(Clone, Debug, PartialEq)]
pub struct ThinkingSwitch {
    pub variable: &'static str,
    pub on: Value,
    pub off: Value,
}

#[derive(Clone)]
pub struct Probe<'a> {
    template: &'a ChatTemplate,
    /// Whether conversations offer a tool. Some models have another template for those.
    with_tools: bool,
    /// Whether the template shows a content only if that is a list of parts.
    needs_parts: bool,
    pub adaptation: Adaptation,
    pub variables: Map<String, Value>,
}

pub fn say(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}

pub fn parameters() -> Value {
    json!({"type": "object", "properties": {ARGUMENT.0: {"type": "string", "description": "Any"}}, "required": [ARGUMENT.0]})
}

fn call(id: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": FUNCTION, "arguments": arguments}})
}

fn calling(text: &str, id: &str) -> Value {
    json!({"role": "assistant", "content": text, "tool_calls": [call(id, &json!({ARGUMENT.0: ARGUMENT.1}).to_string())]})
}

fn result(id: &str, text: &str) -> Value {
    json!({"role": "tool", "content": text, "tool_call_id": id})
}

fn thinking(mut message: Value) -> Value {
    message["reasoning_content"] = THOUGHT.into();
    message
}

impl<'a> Probe<'a> {
    /// With the adaptation that the template needs.
    pub fn new(template: &'a ChatTemplate, with_tools: bool) -> Self {
        let mut probe =
            Self { template, with_tools, needs_parts: false, adaptation: Adaptation::default(), variables: Map::new() };
        let shows_question = |probe: &Self| probe.shows(&[say("user", QUESTION)], &[QUESTION]);
        probe.needs_parts = !shows_question(&probe) && shows_question(&Self { needs_parts: true, ..probe.clone() });
        probe.learn_roles();
        probe.learn_calls();
        probe.learn_turns_with_calls();
        probe
    }

    /// `None` if the template refuses the conversation.
    pub fn render(&self, messages: &[Value]) -> Option<String> {
        let function = json!({"name": FUNCTION, "description": "Any", "parameters": parameters()});
        self.render_with(messages, self.with_tools.then_some(function).into_iter().collect())
    }

    pub fn render_with(&self, messages: &[Value], functions: Vec<Value>) -> Option<String> {
        let mut chat = Conversation {
            messages: messages.iter().filter_map(Value::as_object).cloned().collect(),
            tools: functions.into_iter().map(|function| json!({"type": "function", "function": function})).collect(),
            variables: self.variables.clone(),
            ..Conversation::default()
        };
        let is_answered = messages.last().is_some_and(|last| last["role"] == "assistant");
        chat.variables.insert("add_generation_prompt".into(), (!is_answered).into());
        self.adaptation.arrange(&mut chat);
        let spell = |mut message: Map<String, Value>| {
            if self.needs_parts {
                message["content"] = into_parts(message["content"].take()).into();
            }
            self.adaptation.spell(&mut message);
            message.into()
        };
        self.template.render(std::mem::take(&mut chat.messages).into_iter().map(spell).collect(), &chat).ok()
    }

    fn shows(&self, messages: &[Value], words: &[&str]) -> bool {
        self.render(messages).is_some_and(|text| words.iter().all(|word| text.contains(word)))
    }

    /// Unless the template passes `test` as it is, takes the first of the `changes` with which it does.
    fn learn(&mut self, test: impl Fn(&Self) -> bool, changes: &[fn(&mut Adaptation)]) -> bool {
        let changed = changes.iter().map(|change| {
            let mut probe = self.clone();
            change(&mut probe.adaptation);
            probe
        });
        let found = [self.clone()].into_iter().chain(changed).find(test);
        found.map(|probe| *self = probe).is_some()
    }

    fn learn_to_show(&mut self, messages: &[Value], words: &[&str], changes: &[fn(&mut Adaptation)]) -> bool {
        self.learn(|probe| probe.shows(messages, words), changes)
    }

    fn learn_roles(&mut self) {
        let (user, assistant) = (say("user", QUESTION), say("assistant", ANSWER));
        let (system, other) = (say("system", RESULT), say("system", OTHER));
        self.learn_to_show(
            &[user.clone(), say("user", OTHER)],
            &[QUESTION, OTHER],
            &[|to| to.join_repeated_roles = true],
        );
        self.learn_to_show(&[system.clone(), user.clone()], &[RESULT], &[|to| to.system_as_user = true]);
        let two = [system.clone(), other.clone(), user.clone()];
        self.learn_to_show(&two, &[RESULT, OTHER], &[|to| to.join_system_messages = true]);
        let later = [system, user.clone(), assistant, other, user.clone()];
        self.learn_to_show(&later, &[RESULT, OTHER], &[|to| to.later_system_as_user = true]);

        // A template that prints any role's name has no more use for this one than for a made-up one.
        let first = |role| self.render(&[say(role, OTHER), user.clone()]).filter(|text| text.contains(OTHER));
        let as_any_role = first("probe_role").map(|text| text.replace("probe_role", "developer"));
        let developer = |text| say("developer", text);
        let everywhere = [
            say("system", RESULT),
            developer(OTHER),
            user.clone(),
            say("assistant", ANSWER),
            developer(THOUGHT),
            user.clone(),
        ];
        let is_known = first("developer").is_some_and(|text| Some(text) != as_any_role)
            && self.shows(&everywhere, &[RESULT, OTHER, THOUGHT]);
        self.adaptation.developer_as_system = !is_known;
    }

    fn learn_calls(&mut self) {
        let user = say("user", QUESTION);
        if self.with_tools {
            self.learn_to_show(std::slice::from_ref(&user), &[FUNCTION], &[|to| to.tools_as_text = true]);
            let bare = json!({"name": FUNCTION, "parameters": parameters()});
            let takes_bare =
                |probe: &Self| probe.render_with(std::slice::from_ref(&user), vec![bare.clone()]).is_some();
            self.learn(takes_bare, &[|to| to.needs_descriptions = true]);
        }

        let turn = [user.clone(), calling("", SHORT_ID)];
        let shows_call = |probe: &Self| probe.call_text(&turn).is_some();
        let forms: [fn(&mut Adaptation); 5] = [
            |to| to.arguments = ArgumentsForm::Text,
            |to| to.null_content_with_calls = true,
            |to| (to.null_content_with_calls, to.arguments) = (true, ArgumentsForm::Text),
            |to| to.ids = IdForm::WithName,
            |to| to.calls_as_text = true,
        ];
        self.learn(shows_call, &forms);
        // A template that prints an object as it is would show Python's notation.
        let is_json =
            |probe: &Self| probe.call_text(&turn).is_some_and(|text| !text.contains(&format!("{{'{}'", ARGUMENT.0)));
        self.learn(is_json, &forms[..1]);
        let broken = json!({"role": "assistant", "content": "", "tool_calls": [call(SHORT_ID, OTHER)]});
        self.learn_to_show(&[user.clone(), broken], &[OTHER], &[|to| to.arguments = ArgumentsForm::Object]);

        let answered = |id| [user.clone(), calling("", id), result(id, RESULT)];
        self.learn_to_show(
            &answered(SHORT_ID),
            &[RESULT],
            &[
                |to| to.results_need_names = true,
                |to| to.results_as_user = true,
                |to| (to.results_as_user, to.calls_as_text) = (true, true),
            ],
        );
        self.learn_to_show(&answered("call_probe_0001"), &[RESULT], &[|to| to.ids = IdForm::NineCharacters]);
    }

    fn learn_turns_with_calls(&mut self) {
        let user = say("user", QUESTION);
        let mut two = calling("", SHORT_ID);
        two["tool_calls"] = json!([two["tool_calls"][0], call("probe0002", &json!({ARGUMENT.0: OTHER}).to_string())]);
        let both = [user.clone(), two, result(SHORT_ID, RESULT), result("probe0002", ANSWER)];
        self.learn_to_show(&both, &[ARGUMENT.1, OTHER, RESULT, ANSWER], &[|to| to.one_call_a_message = true]);

        let turn = |message| [user.clone(), message, result(SHORT_ID, RESULT)];
        let shows_thought = |probe: &Self| {
            probe.shows(&turn(thinking(calling("", SHORT_ID))), &[THOUGHT])
                || probe.shows(&[user.clone(), thinking(say("assistant", ANSWER))], &[THOUGHT])
        };
        let shows_parts = self.needs_parts || !Self { needs_parts: true, ..self.clone() }.prints_parts();
        let forms: [fn(&mut Adaptation); 3] = [
            |to| to.reasoning = ReasoningForm::Key("reasoning"),
            |to| to.reasoning = ReasoningForm::Key("thinking"),
            |to| to.reasoning = ReasoningForm::Part,
        ];
        self.learn(shows_thought, &forms[..if shows_parts { 3 } else { 2 }]);

        // The conversation has to be able to go on, too.
        let shows_text = |probe: &Self, message: Value| {
            let turn = turn(message);
            let longer = [&turn[..], &[say("assistant", OTHER), user.clone()]].concat();
            probe.shows(&turn, &[ANSWER, ARGUMENT.1, RESULT]) && probe.render(&longer).is_some()
        };
        self.learn(
            |probe| shows_text(probe, calling(ANSWER, SHORT_ID)),
            &[
                |to| to.text_with_calls = TextWithCalls::OwnMessage,
                |to| to.text_with_calls = TextWithCalls::BeforeResult,
            ],
        );
        self.learn(
            |probe| shows_text(probe, thinking(calling(ANSWER, SHORT_ID))),
            &[
                |to| to.text_with_reasoning_and_calls = TextWithCalls::OwnMessage,
                |to| to.text_with_reasoning_and_calls = TextWithCalls::BeforeResult,
            ],
        );
    }

    /// Whether a list of parts comes out as a list, and not as its text.
    fn prints_parts(&self) -> bool {
        let text = self.render(&[say("user", QUESTION), say("assistant", ANSWER)]).unwrap_or_default();
        ["'", "\""].iter().any(|quote| text.contains(&format!("{ANSWER}{quote}")))
    }

    /// What follows the question, if that shows the call.
    fn call_text(&self, messages: &[Value]) -> Option<String> {
        let text = self.render(messages)?;
        // Tools that are given as text come after the question.
        let asked = self.render(&messages[..1]).unwrap_or_default();
        let after = &text[shared_len(&text, &asked).min(text.find(ARGUMENT.1)?)..];
        (after.contains(FUNCTION) || text.matches(FUNCTION).count() > asked.matches(FUNCTION).count())
            .then(|| after.into())
    }

    /// What the model would write after `question` to give `answer`, with whatever the template adds after the turn.
    pub fn generated(&self, answer: Value, functions: Vec<Value>) -> Option<String> {
        let question = say("user", QUESTION);
        let prompt = self.render_with(std::slice::from_ref(&question), functions.clone())?;
        let whole = self.render_with(&[question, answer], functions)?;
        let (prompt, whole) = (prompt.rsplit_once(QUESTION)?.1, whole.rsplit_once(QUESTION)?.1);
        let shared = shared_len(prompt, whole);
        // Where the two differ inside a marker, that marker is the model's.
        let marker = whole[..shared].rfind('<').filter(|&at| shared < prompt.len() && !whole[at..shared].contains('>'));
        Some(whole[marker.unwrap_or(shared)..].into())
    }

    /// What the model would write to call `FUNCTION` with `ARGUMENT`, if the template has its own way to show that.
    pub fn generated_call(&self) -> Option<String> {
        let function = json!({"name": FUNCTION, "description": "Any", "parameters": parameters()});
        self.generated(calling("", SHORT_ID), vec![function]).filter(|_| !self.adaptation.calls_as_text)
    }

    pub fn thinking_switch(&self) -> Option<ThinkingSwitch> {
        let switch = |variable, on: Value, off: Value| ThinkingSwitch { variable, on, off };
        let candidates = [
            switch("enable_thinking", true.into(), false.into()),
            switch("thinking", true.into(), false.into()),
            switch("thinking_mode", "enabled".into(), "disabled".into()),
            switch("thinking_mode", "thinking".into(), "chat".into()),
        ];
        let prompt = |variable, value: &Value| self.with(variable, value.clone()).render(&[say("user", QUESTION)]);
        candidates.into_iter().find(|ThinkingSwitch { variable, on, off }| {
            prompt(variable, on).zip(prompt(variable, off)).is_some_and(|(on, off)| on != off)
        })
    }

    pub fn with(&self, variable: &str, value: Value) -> Self {
        let mut probe = self.clone();
        probe.variables.insert(variable.into(), value);
        probe
    }

    /// Renderings in which a template that knows reasoning shows its markers.
    pub fn reasoning_samples(&self) -> Vec<String> {
        let user = say("user", QUESTION);
        let conversations = [
            vec![user.clone()],
            vec![user.clone(), thinking(say("assistant", ANSWER))],
            vec![user, thinking(calling("", SHORT_ID)), result(SHORT_ID, RESULT)],
        ];
        let switched = self
            .thinking_switch()
            .into_iter()
            .flat_map(|ThinkingSwitch { variable, on, off }| [on, off].map(|value| self.with(variable, value)));
        let probes = switched.chain([self.clone()]);
        probes.flat_map(|probe| conversations.iter().filter_map(move |messages| probe.render(messages))).collect()
    }

    /// Whether `chat` has `documents` that make no difference to a prompt.
    pub fn drops_documents(template: &'a ChatTemplate, adaptation: Adaptation, chat: &Conversation) -> bool {
        if chat.variables.get("documents").is_none_or(|given| given.is_null() || *given == json!([])) {
            return false;
        }
        let (with_tools, variables) = (!chat.tools.is_empty(), chat.variables.clone());
        let given = Self { template, with_tools, needs_parts: false, adaptation, variables };
        let without = given.with("documents", Value::Null);
        let messages = [say("system", OTHER), say("user", QUESTION)];
        let is_same = |messages: &[Value]| given.render(messages) == without.render(messages);
        given.render(&messages[1..]).is_some() && is_same(&messages[1..]) && is_same(&messages)
    }

    /// Whether a message with this role is left out without a word.
    pub fn drops_role(template: &'a ChatTemplate, with_tools: bool, role: &str) -> bool {
        let probe =
            Self { template, with_tools, needs_parts: false, adaptation: Adaptation::default(), variables: Map::new() };
        let placements = [
            vec![say(role, OTHER), say("user", QUESTION)],
            vec![say("user", QUESTION), say(role, OTHER)],
            vec![say("user", QUESTION), say("assistant", ANSWER), say(role, OTHER)],
        ];
        let rendered: Vec<_> = placements.iter().filter_map(|messages| probe.render(messages)).collect();
        rendered.iter().any(|text| text.contains(QUESTION)) && !rendered.iter().any(|text| text.contains(OTHER))
    }
}

/// In whole characters.
fn shared_len(a: &str, b: &str) -> usize {
    a.chars().zip(b.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()
}
