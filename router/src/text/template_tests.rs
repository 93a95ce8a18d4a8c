//! Whole conversations through templates of our own, and calls through real ones for `scripts/check-chat-templates`.

use std::sync::Arc;

use serde_json::{Value, json};

use super::chat_format::ChatFormat;
use super::probe::Probe;
use super::reasoning::{ReasoningParser, Start, THINK};
use super::template::ChatTemplate;
use super::tool_calls::ToolCallParser;
use super::tool_calls::formats::{HERMES, JSON_LIST};
use super::tool_calls::tests::{examples, read};
use crate::config::ParserFlags;
use crate::types::{CallMode, Conversation, Function, Grammar, Reasoning, proto};

const TURNS: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}";

fn template(source: &str) -> ChatTemplate {
    let special_tokens = [("bos_token".into(), "<s>".into()), ("eos_token".into(), "</s>".into())].into();
    let chat_templates = [("default".into(), source.into())].into();
    ChatTemplate::new(&proto::TokenizerConfig { chat_templates, special_tokens, ..Default::default() }, 20_000_000)
}

fn format(template: &ChatTemplate) -> ChatFormat {
    ChatFormat::new(template, None, &ParserFlags::default()).unwrap()
}

fn render(source: &str, mut chat: Conversation) -> Result<String, String> {
    let template = template(source);
    let adaptation = format(&template).adapt(&mut chat, &template).map_err(|error| error.to_string())?;
    let mut messages = std::mem::take(&mut chat.messages);
    messages.iter_mut().for_each(|message| adaptation.spell(message));
    template.render(messages.into_iter().map(Value::from).collect(), &chat).map_err(|error| error.to_string())
}

fn conversation(messages: Value) -> Conversation {
    Conversation { messages: serde_json::from_value(messages).unwrap(), ..Conversation::default() }
}

const WORDS: [&str; 12] = [
    "Be brief",
    "In French",
    "Ports?",
    "Looking",
    "Brest",
    "Calais",
    "Ebb",
    "Flood",
    "Both.",
    "Be kind",
    "Why?",
    "Tide tables",
];

/// An agent's loop, with all of `WORDS` in it.
fn agent_loop() -> Conversation {
    let call = |id, port| json!({"id": id, "type": "function", "function": {"name": "tide", "arguments": json!({"port": port}).to_string()}});
    let port = json!({"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}, "required": ["port"]});
    let tool =
        json!({"type": "function", "function": {"name": "tide", "description": "Tide tables", "parameters": port}});
    let messages = json!([
        {"role": "system", "content": "Be brief"},
        {"role": "developer", "content": "In French"},
        {"role": "user", "content": "Ports?"},
        {"role": "assistant", "content": "Looking", "tool_calls": [call("call_1", "Brest"), call("call_2", "Calais")]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Ebb"},
        {"role": "tool", "tool_call_id": "call_2", "content": "Flood"},
        {"role": "assistant", "content": "Both."},
        {"role": "system", "content": "Be kind"},
        {"role": "user", "content": "Why?"},
    ]);
    Conversation { tools: vec![tool], ..conversation(messages) }
}

#[test]
fn all_of_a_conversation_reaches_the_prompt_whatever_the_template_lacks() {
    let each = |body: &str| format!("{{% for m in messages %}}{body}{{% endfor %}}");
    let refuse_if = |condition: &str| format!("{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}");
    let calls = |body: &str| format!("{{{{ tools | tojson }}}}{}", each(&format!("<{{{{ m.role }}}}>{body}")));
    for (source, expected) in [
        // It has the words, and no use for them.
        (
            each(
                "{# tools tool_calls developer #}{% if m.role in ['system', 'user', 'assistant'] %}<{{ m.role }}>{{ m.content }}{% endif %}",
            ),
            "<user><tool_response>\nEbb\n</tool_response>\n\n<tool_response>\nFlood",
        ),
        (
            each(&(refuse_if("m.role != ['user', 'assistant'][loop.index0 % 2]") + "<{{ m.role }}>{{ m.content }}")),
            "<user>Be brief\n\nIn French\n\nPorts?<assistant>",
        ),
        (
            each("{% if m.role != 'system' or loop.first %}<{{ m.role }}>{{ m.content }}{% endif %}"),
            "<system>Be brief\n\nIn French<user>",
        ),
        (
            calls(
                "{% if m.content is none %}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}{% else %}{{ m.content }}{% endif %}",
            ),
            r#"<assistant>Looking<assistant>tide{"port":"Brest"}tide"#,
        ),
        (
            calls("{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}"),
            r#"<tool>Ebb<assistant>{"name": "tide", "arguments": {"port": "Calais"}}<tool>Flood"#,
        ),
        (
            calls(
                &("{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}{{ m.tool_call_id }}".to_owned()
                    + &refuse_if("m.role == 'tool' and m.tool_call_id | length != 9")),
            ),
            "Floodcall00001",
        ),
        (
            calls(
                "{{ m.content }}{% for c in m.tool_calls %}{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}{{ m.tool_call_id }}",
            ),
            "Floodfunctions.tide:1",
        ),
        (
            calls("{{ m.name + ': ' if m.role == 'tool' }}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"),
            "<tool>tide: Ebb",
        ),
    ] {
        let prompt = render(&source, agent_loop()).unwrap();
        assert!(WORDS.iter().chain([&expected]).all(|word| prompt.contains(word)), "{source}\n{prompt}");
    }
}

#[test]
fn results_get_the_order_of_their_calls() {
    let all = "{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}";
    let first = "{{ m.tool_calls[0] | tojson if m.tool_calls }}{% endfor %}";
    for source in [TURNS.into(), TURNS.replace("{% endfor %}", all), TURNS.replace("{% endfor %}", first)] {
        let mut chat = agent_loop();
        chat.messages.swap(4, 5);
        assert_eq!(render(&source, chat), render(&source, agent_loop()), "{source}");
    }
    let mut chat = agent_loop();
    chat.messages[4]["tool_call_id"] = "unknown".into();
    assert!(render(&TURNS.replace("{% endfor %}", all), chat).unwrap().contains("<tool>Flood<tool>Ebb"));
}

#[test]
fn joined_messages_keep_the_reasoning_of_both() {
    let source = "{% for m in messages %}{{ raise_exception('no') if m.role != ['user', 'assistant'][loop.index0 % 2] }}\
        <{{ m.reasoning_content }}>{{ m.content }}{% endfor %}";
    let said = |text: &str| json!({"role": "assistant", "content": text, "reasoning_content": text.to_lowercase()});
    let messages =
        json!([{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}, said("C"), said("D")]);
    assert_eq!(render(source, conversation(messages)).unwrap(), "<>A<c\n\nd>B\n\nC\n\nD");
}

#[test]
fn documents_that_the_template_would_leave_out_are_refused() {
    let chat = |documents| {
        let mut chat = conversation(json!([{"role": "user", "content": "A"}]));
        chat.variables.insert("documents".into(), documents);
        chat
    };
    let showing = "{{ documents[0].text if documents }}".to_owned() + TURNS;
    assert_eq!(render(&showing, chat(json!([{"text": "B"}]))).unwrap(), "B<user>A");
    assert!(render(TURNS, chat(json!([{"text": "B"}]))).unwrap_err().contains("`documents`"));
    assert_eq!(render(TURNS, chat(json!([]))).unwrap(), "<user>A");
}

#[test]
fn beside_a_response_format_a_call_is_written_as_the_prompt_asks() {
    assert!(render(TURNS, agent_loop()).unwrap().contains("answer with <tool_call>{"));
    let (format, either) = (format(&template(TURNS)), CallMode::Or(Arc::new(Grammar::Regex("a".into()))));
    assert_eq!([either, CallMode::Required].map(|mode| format.forced_syntax(&mode)), [HERMES, JSON_LIST]);
}

#[test]
fn the_developer_role_is_kept_only_for_a_template_that_knows_it() {
    let chat = || conversation(json!([{"role": "developer", "content": "A"}, {"role": "user", "content": "B"}]));
    assert_eq!(render(TURNS, chat()).unwrap(), "<system>A<user>B");
    let knowing = TURNS.replace("m.role", "'dev' if m.role == 'developer' else m.role");
    assert_eq!(render(&knowing, chat()).unwrap(), "<dev>A<user>B");
}

#[test]
fn a_role_that_the_template_would_leave_out_is_refused() {
    let chat = || conversation(json!([{"role": "user", "content": "A"}, {"role": "critic", "content": "B"}]));
    assert_eq!(render(TURNS, chat()).unwrap(), "<user>A<critic>B");
    assert!(
        render(&TURNS.replace("in messages", "in messages if m.role == 'user'"), chat())
            .unwrap_err()
            .contains("critic")
    );
}

#[test]
fn earlier_reasoning_gets_the_key_that_the_template_reads() {
    for key in ["reasoning_content", "reasoning", "thinking"] {
        let messages =
            json!([{"role": "user", "content": "A"}, {"role": "assistant", "content": "C", "reasoning_content": "B"}]);
        let source = TURNS.replace("{{ m.content", &format!("{{{{ m.{key} }}}}{{{{ m.content"));
        assert_eq!(render(&source, conversation(messages)).unwrap(), "<user>A<assistant>BC");
    }
}

#[test]
fn an_effort_reaches_the_template_and_sets_its_own_switch() {
    let picky = "{{ raise_exception('no') if reasoning_effort == 'none' }}{{ 'on' if thinking else 'off' }} {{ reasoning_effort }}";
    for (source, effort, expected) in [
        ("{{ 'off' if enable_thinking is false else 'on' }} {{ reasoning_effort }}", "none", "off none"),
        ("{{ thinking_mode }}", "low", "enabled"),
        (picky, "high", "on high"),
        (picky, "none", "off "),
    ] {
        let reasoning = Reasoning { effort: Some(effort.into()), ..Reasoning::default() };
        let chat = Conversation { reasoning, ..conversation(json!([{"role": "user", "content": "A"}])) };
        assert_eq!(render(source, chat).unwrap(), expected);
    }
}

/// A template that writes a call as `example` does.
pub fn template_for(example: &str) -> String {
    let call = example.replace("tide", "{% endraw %}{{ c.function.name }}{% raw %}");
    let call = call.replace("port", "{% endraw %}{{ c.function.arguments | first }}{% raw %}");
    let call = call.replace("29200", "{% endraw %}{{ c.function.arguments.values() | first }}{% raw %}");
    let calls = format!("{{% for c in m.tool_calls %}}{{% raw %}}{call}{{% endraw %}}{{% endfor %}}");
    format!(
        "{{{{ tools | tojson if tools }}}}{{% for m in messages %}}({{{{ m.role }}}}){{{{ m.content }}}}{calls}{{% endfor %}}{{{{ '(assistant)' if add_generation_prompt }}}}"
    )
}

#[test]
fn each_syntax_is_found_by_rendering_a_call() {
    for (syntax, example) in examples() {
        assert_eq!(format(&template(&template_for(example))).syntax(), Some(syntax), "{example}");
    }
    let mentions = format(&template(&format!("{{# <tool_call> <think> [THINK] #}}{TURNS}")));
    assert_eq!((mentions.tool_call_parser(), mentions.reasoning_parser()), (None, None));
}

#[test]
fn a_marker_that_two_families_share_is_not_enough() {
    let gemma = examples().find(|(_, example)| example.starts_with("<|tool_call>")).unwrap().1;
    let source = "{{ '<|think|>' if enable_thinking }}".to_owned() + &template_for(gemma);
    assert_eq!(format(&template(&source)).reasoning_parser(), Some("gemma4"));
}

#[test]
fn flags_come_before_a_response_template_and_that_before_the_probes() {
    let hermes = template(&(template_for(examples().next().unwrap().1) + "{{ '[THINK]' if enable_thinking }}"));
    let declared = |open| {
        json!({"fields": {"thinking": {"open": "<a>", "close_pattern": r"</a>\s*"}, "tool_calls": {"open": open, "close": "</tool_call>", "content": "json"}}}).to_string()
    };
    let names = |declared: Option<String>, flags: [Option<&str>; 2]| {
        let [tool_calls, reasoning] = flags.map(|name| name.map(String::from));
        let format = ChatFormat::new(&hermes, declared.as_deref(), &ParserFlags { tool_calls, reasoning });
        format
            .map(|format| [format.tool_call_parser().unwrap(), format.reasoning_parser().unwrap()])
            .map_err(|problem| problem.cause)
    };
    assert_eq!(names(None, [None; 2]), Ok(["hermes", "mistral"]));
    assert_eq!(names(Some(declared("<tool_call>")), [None; 2]), Ok(["hermes", "response_template"]));
    assert_eq!(names(Some(declared("<call>")), [None; 2]), Ok(["response_template"; 2]));
    assert_eq!(names(Some(declared("<call>")), [Some("qwen3_coder"), Some("qwen3")]), Ok(["qwen_xml", "think"]));
    assert_eq!(names(None, [Some("other"), None]), Err("--tool-call-parser other is unknown".into()));
}

/// Whether calls that the template renders are read back as they were; or `None` if it renders none.
fn round_trip(template: &ChatTemplate, format: &ChatFormat) -> Option<Result<(), String>> {
    let text = |kind| json!({"type": kind, "description": "Any"});
    let properties = json!({
        "port": text("string"), "note": text("string"), "days": text("integer"), "deep": text("boolean"),
        "boats": {"type": "array", "description": "Any", "items": text("string")},
        "crew": {"type": "object", "description": "Any", "additionalProperties": text("number")},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["port"]});
    let first = json!({"port": "29200", "note": "Köln, {a} & <b>:\nit's late", "days": 3, "deep": true, "boats": ["a", "b c"], "crew": {"size": 1.5}});
    let probe = Probe::new(template, true);
    probe.generated_call()?;
    let count = if probe.adaptation.one_call_a_message { 1 } else { 2 };
    let calls = &[("get_tide", first), ("get_tide_table", json!({"port": "Brest"}))][..count];
    let tool_calls = calls.iter().enumerate().map(|(index, (name, arguments))| {
        json!({"id": format!("call{index:05}"), "type": "function", "function": {"name": name, "arguments": arguments.to_string()}})
    });
    let offered = calls.iter().map(|(name, _)| json!({"name": name, "description": "Any", "parameters": parameters}));
    let answer = json!({"role": "assistant", "content": "", "tool_calls": tool_calls.collect::<Value>()});
    let written = probe.generated(answer, offered.collect()).unwrap_or_default();

    let answer =
        ReasoningParser::new(format.reasoning.unwrap_or(THINK), Start::BeforeReasoning).push(&written, true).answer;
    let functions =
        calls.iter().map(|(name, _)| Function { name: (*name).into(), parameters: parameters.clone(), strict: false });
    let parser = ToolCallParser::new(functions.collect::<Arc<_>>(), &format.accepted_syntaxes(), false);
    let (_, found) = read(parser, &answer.split_inclusive(|_| true).collect::<Vec<_>>());
    let found: Vec<_> =
        found.iter().map(|(name, text)| (&**name, serde_json::from_str(text).unwrap_or(Value::Null))).collect();
    Some(if found == calls && format.syntax().is_some() { Ok(()) } else { Err(written) })
}

#[test]
#[ignore = "for scripts/check-chat-templates, which has the templates"]
fn real_templates() {
    let (mut with_calls, mut round_trips, mut all, mut complete) = (0, 0, 0, 0);
    for path in std::env::var("CHAT_TEMPLATES").unwrap().lines() {
        let source = std::fs::read_to_string(path).unwrap();
        let (template, name) = (template(&source), path.rsplit('/').next().unwrap());
        let format = format(&template);
        let outcome = round_trip(&template, &format);
        let verdict = match &outcome {
            None => "renders no calls".into(),
            Some(Ok(())) => "round-trips".into(),
            Some(Err(written)) => format!("FAILS on {written:?}"),
        };
        let Conversation { messages, tools, .. } = agent_loop();
        let messages: Vec<_> = messages.into_iter().map(Value::from).collect();
        let lost = match Probe::new(&template, true).render_with(&messages, vec![tools[0]["function"].clone()]) {
            Some(prompt) => {
                WORDS.iter().filter(|word| !prompt.contains(*word)).map(|word| format!("; LOSES {word:?}")).collect()
            }
            None => String::from("; REFUSES an agent's loop"),
        };
        let [calls, reasoning] = [format.tool_call_parser(), format.reasoning_parser()].map(|name| name.unwrap_or("-"));
        println!("{name:<60}{calls:<13}{reasoning:<12}{verdict}{lost}");
        with_calls += usize::from(outcome.is_some());
        round_trips += usize::from(outcome == Some(Ok(())));
        (all, complete) = (all + 1, complete + usize::from(lost.is_empty()));
    }
    println!("{complete} of {all} templates show all of an agent's loop");
    println!("{round_trips} of {with_calls} templates that render calls round-trip");
    assert!(100 * round_trips >= 95 * with_calls && with_calls > 0);
}
