use std::sync::Arc;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use super::formats::{EXAMPLES, FORMATS, common};
use super::parser::{CallEvent, ToolCallParser};
use super::syntax::Syntax;
use super::values::Schema;
use crate::types::{Function, fuzz};

pub fn functions() -> Arc<[Function]> {
    let properties = json!({
        "port": {"type": "string"},
        "days": {"type": "integer"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "deep": {"type": "boolean"},
        "when": {"type": "string", "format": "date"},
        "boats": {"type": "array", "items": {"$ref": "#/$defs/boat"}},
    });
    let boat = json!({"type": "object", "properties": {"id": {"type": "string"}, "crew": {"type": "integer"}}});
    let tide = json!({"type": "object", "properties": properties, "required": ["port"], "$defs": {"boat": boat}});
    let function = |name: &str, parameters| Function { name: name.into(), parameters, strict: false };
    [function("tide", tide), function("now", json!({"type": "object", "properties": {}}))].into()
}

/// Each variant, with its example.
pub fn examples() -> impl Iterator<Item = (Syntax, &'static str)> {
    FORMATS.iter().zip(EXAMPLES).flat_map(|(format, examples)| {
        assert_eq!(format.variants.len(), examples.len(), "{}", format.name);
        format.variants.iter().copied().zip(examples.iter().copied())
    })
}

/// The text, and each call's name and arguments.
pub fn read(mut parser: ToolCallParser, pieces: &[&str]) -> (String, Vec<(String, String)>) {
    let mut events: Vec<_> = pieces.iter().flat_map(|piece| parser.push(piece)).collect();
    events.extend(parser.finish(false));
    let (mut text, mut calls, mut open) = (String::new(), Vec::<(String, String)>::new(), false);
    for event in events {
        assert_eq!(open, matches!(event, CallEvent::Arguments(_) | CallEvent::End), "{pieces:?}");
        open = matches!(event, CallEvent::Start(_) | CallEvent::Arguments(_));
        match event {
            CallEvent::Text(more) => text += &more,
            CallEvent::Start(name) => calls.push((name, String::new())),
            CallEvent::Arguments(more) => calls.last_mut().unwrap().1 += &more,
            CallEvent::End => {}
        }
    }
    assert!(!open);
    (text, calls)
}

fn find(syntaxes: &[Syntax], text: &str) -> (String, Value) {
    let (text, calls) = read(ToolCallParser::new(functions(), syntaxes, false), &[text]);
    let parse = |(name, arguments): (String, String)| {
        json!([name, serde_json::from_str::<Value>(&arguments).expect(&arguments)])
    };
    (text, calls.into_iter().map(parse).collect())
}

fn syntax(name: &str) -> &'static [Syntax] {
    FORMATS.iter().find(|format| format.name == name).unwrap().variants
}

#[test]
fn each_formats_example_gives_its_calls_and_no_text() {
    let calls = [json!(["tide", {"port": "29200", "days": 3}]), json!(["now", {}])];
    for (syntax, example) in examples() {
        let expected = json!(calls[..if syntax.separator.is_some() { 2 } else { 1 }]);
        assert_eq!(find(&[syntax], example), (String::new(), expected.clone()), "{example}");
        if !syntax.only_first {
            assert_eq!(find(&[syntax], &format!("Well.\n{example}\n")), ("Well.".into(), expected), "{example}");
        }
    }
}

#[test]
fn json_calls_are_found_in_the_spellings_that_models_use() {
    let common: Vec<_> = common().collect();
    for (text, content) in [
        (r#"<tool_call>{"name":"tide","arguments":{"port": "}é"}}</tool_call><tool_call>{"name": "now"}"#, ""),
        (
            r#"<tool_call>{"arguments": {"port": "}é"}, "name": "tide"}</tool_call><tool_call>{"name": "now", "arguments": "{}"}"#,
            "",
        ),
        (
            r#"{"name": "tide", "parameters": {'port': '}é',}}; {"type": "function", "name": "now", "parameters": {}}"#,
            "",
        ),
        (r#"<|python_tag|>{"name": "tide", "parameters": {"port": "}é"}} {"name": "now"} Done"#, "Done"),
        (
            r#"[TOOL_CALLS] [{"name": "tide", "arguments": {"port": "}é"}, "id": "a"}, {"name": "now", "arguments": {}}]"#,
            "",
        ),
        (r#"So[TOOL_CALLS]tide[ARGS]{"port": "}é"}[TOOL_CALLS]now[CALL_ID]a1b2[ARGS]{}"#, "So"),
    ] {
        assert_eq!(find(&common, text), (content.into(), json!([["tide", {"port": "}é"}], ["now", {}]])), "{text}");
    }
}

#[test]
fn markers_that_are_mixed_up_still_give_the_calls_and_no_text() {
    let common: Vec<_> = common().collect();
    for (form, content) in [
        ("<tool_call>[%1, %2]</tool_call>", ""),
        ("So <tool_call>\n[%1, %2]\n</tool_call>", "So"),
        ("[TOOL_CALLS]%1[TOOL_CALLS] %2", ""),
        ("<tool_call>\n%1\n%2\n</tool_call>", ""),
        ("So <tool_call>%1, %2</tool_call>", "So"),
        ("%1</tool_call>%2\n</tool_call>", ""),
    ] {
        let text = form.replace("%1", r#"{"name": "tide", "arguments": {"port": "a"}}"#);
        let text = text.replace("%2", r#"{"name": "now", "arguments": {}}"#);
        assert_eq!(find(&common, &text), (content.into(), json!([["tide", {"port": "a"}], ["now", {}]])), "{text}");
    }
}

#[test]
fn cdata_is_markup_only_in_the_format_that_has_it() {
    for value in ["<![CDATA[a]]>", "<![CDATA[a]]> b"] {
        let text = format!("<tool_call><function=tide><parameter=port>{value}</parameter></function></tool_call>");
        assert_eq!(find(syntax("qwen_xml"), &text).1, json!([["tide", {"port": value}]]));
    }
    let text = r#"<function name="tide"><param name="port"><![CDATA[a</param>]]></param></function>"#;
    assert_eq!(find(syntax("minicpm"), text).1, json!([["tide", {"port": "a</param>"}]]));
}

#[test]
fn a_parameter_keeps_its_type_behind_a_union_or_a_reference_beside_a_type() {
    let port = json!({"properties": {"port": {"type": "string"}}});
    let unions = ["oneOf", "anyOf", "allOf"].map(|key| json!({"type": "object", key: [{"$ref": "#/$defs/a"}]}));
    for mut root in unions.into_iter().chain([json!({"type": "object", "$ref": "#/$defs/a"})]) {
        root["$defs"] = json!({"a": port});
        assert_eq!(Schema::new(&root).property("port").to_json("29200"), "\"29200\"", "{root}");
    }
    assert!(Schema::new(&json!({"type": "object", "$ref": "#"})).property("port").types().is_empty());
}

#[test]
fn what_is_no_call_stays_text() {
    let all: Vec<_> = examples().map(|(syntax, _)| syntax).collect();
    for text in [
        " Hello, [tide] <tool ",
        r#"{"name": "Ada"}"#,
        r#"Say {"name": "tide"} or tide(port="a")"#,
        r#"<tool_call>{"name": "tide", "arguments": 3}</tool_call>"#,
        r#"<tool_call>{"name": "other", "arguments": {}}</tool_call>"#,
        "<tool_call><function=tides></function></tool_call>",
        "[TOOL_CALLS]nowhere{}",
    ] {
        assert_eq!(find(&all, text), (text.into(), json!([])));
    }
}

#[test]
fn values_between_tags_get_the_type_that_the_schema_gives() {
    for (key, written, expected) in [
        ("port", "29200", json!("29200")),
        ("port", "\n\n a \"b\" \\n <i>\n\n", json!("\n a \"b\" \\n <i>\n")),
        ("port", "null", json!("null")),
        ("note", "None", json!(null)),
        ("note", "None of it", json!("None of it")),
        ("note", "", json!("")),
        ("days", "\n3\n", json!(3)),
        ("days", "three", json!("three")),
        ("deep", "True", json!(true)),
        ("when", "2031-01-02", json!("2031-01-02")),
        ("when", "\"2031-01-02\"", json!("2031-01-02")),
        ("boats", "[{'id': \"it's\", 'crew': None}]", json!([{"id": "it's", "crew": null}])),
        ("other", "4.5", json!(4.5)),
        ("other", "(a)", json!("(a)")),
    ] {
        let text = format!("<tool_call><function=tide><parameter={key}>{written}</parameter></function></tool_call>");
        assert_eq!(find(syntax("qwen_xml"), &text).1, json!([["tide", {key: expected}]]), "{written}");
    }
}

#[test]
fn nested_values_are_read_in_each_notation() {
    let m3 = r#"@<tool_call>@<invoke name="tide">@<boats>@<item>@<id>7@</id>@<crew>2@</crew>@</item>@</boats>@<deep>true@</deep>@<port>it's "x"@</port>@</invoke>"#;
    for (format, text) in [
        ("minimax_m3", &*m3.replace('@', "]<]minimax[>[")),
        ("pythonic", r#"[tide(boats=[{'id': '7', "crew": 2},], deep=True, port='it\'s "x"')]"#),
        ("gemma4", r#"<|tool_call>call:tide{boats:[{id:<|"|>7<|"|>,crew:2}],deep:true,port:<|"|>it's "x"<|"|>}"#),
    ] {
        let expected = json!([["tide", {"boats": [{"id": "7", "crew": 2}], "deep": true, "port": "it's \"x\""}]]);
        assert_eq!(find(syntax(format), text).1, expected, "{text}");
    }
}

#[test]
fn a_long_string_is_passed_on_as_it_is_written() {
    for (syntax, example) in examples() {
        let mut parser = ToolCallParser::new(functions(), &[syntax], false);
        parser.push(example.split_once("29200").unwrap().0);
        parser.push("a");
        assert_eq!(parser.push("bc"), [CallEvent::Arguments("bc".into())], "{example}");
        assert_eq!(parser.finish(true), [CallEvent::End]);
    }
}

#[test]
fn a_stream_joins_to_the_whole_answer_wherever_it_is_cut() {
    let (mut random, mut with_calls) = (StdRng::seed_from_u64(0), 0);
    for (syntax, example) in examples() {
        let syntaxes: Vec<_> = [syntax].into_iter().chain(common()).collect();
        let noise = [example, "{", "}", "\"", "'", "\\", "[", "<", ",", " ", "\n", "é", "now", "None", "<![CDATA["];
        for _ in 0..40 {
            // The example, with a few of its parts lost or replaced.
            let parts: Vec<_> = example.split_inclusive(|_| random.random_bool(0.15)).collect();
            let spoil = |part| if random.random_bool(0.07) { noise[random.random_range(0..noise.len())] } else { part };
            let text: String = parts.into_iter().map(spoil).collect();
            let pieces: Vec<_> = text.split_inclusive(|_| random.random_bool(0.4)).collect();
            let parser = || ToolCallParser::new(functions(), &syntaxes, false);
            let whole = read(parser(), &[&text]);
            assert_eq!(read(parser(), &pieces), whole, "{pieces:?}");
            assert!(whole.0 == text || !whole.1.is_empty(), "{text}");
            with_calls += whole.1.len().min(1);
        }
    }
    assert!(with_calls > 800, "{with_calls}");
}

#[test]
fn fuzz_tool_calls_in_any_format_do_not_depend_on_the_pieces() {
    let (syntaxes, samples): (Vec<_>, Vec<_>) = examples().unzip();
    let functions = functions();
    fuzz::run(&samples.clone(), move |text, random| {
        // Mostly the format whose example the text still resembles.
        let shared = |at: &usize| text.bytes().zip(samples[*at].bytes()).take_while(|(a, b)| a == b).count();
        let nearest = (0..samples.len()).max_by_key(shared).filter(|_| random.random_bool(0.7));
        let own = syntaxes[nearest.unwrap_or_else(|| random.random_range(0..syntaxes.len()))];
        let accepted: Vec<_> = [own].into_iter().chain(common()).collect();
        let parser = || ToolCallParser::new(functions.clone(), &accepted, false);
        let (whole, pieces) = (read(parser(), &[text]), fuzz::pieces(text, random));
        assert_eq!(read(parser(), &pieces), whole, "{pieces:?}");
        assert!(whole.0 == text || !whole.1.is_empty());
    });
}
