use std::sync::Arc;
use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Map, Value, json};

use super::compiler::GrammarCompiler;
use super::constraint::{Constraint, GrammarState};
use crate::config::{Limit, Limits, ParserFlags};
use crate::text::reasoning::{FORMATS, ReasoningFormat, Start, THINK};
use crate::text::template_tests::template_for;
use crate::text::tool_calls::ToolCallParser;
use crate::text::tool_calls::tests::{examples, functions, read};
use crate::text::{Opening, Tokenizer};
use crate::types::{Account, CallMode, Function, Grammar, MemoryBudget, ToolCalls, proto};

/// After the 256 bytes.
const MORE_TOKENS: [&str; 4] = ["</s>", "<pad>", ">{", "\"}"];
const EOS: u32 = 256;
const VOCAB_SIZE: usize = 260;

struct Model {
    tokenizer: Arc<Tokenizer>,
    compiler: GrammarCompiler,
}

impl Model {
    fn new(template: &str) -> Self {
        let tokens = (0..256).map(|byte| format!("<0x{byte:02X}>")).chain(MORE_TOKENS.map(String::from));
        let vocab: Map<_, _> = tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect();
        let special = |id: usize| json!({"id": id, "content": MORE_TOKENS[id - 256], "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
        let tokenizer = json!({
            "added_tokens": [special(256), special(257)],
            "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
            "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        });
        let chat_templates = [("default".into(), template.into())].into();
        let config = proto::TokenizerConfig {
            tokenizer: tokenizer.to_string(),
            chat_templates,
            eos_ids: vec![EOS],
            ..Default::default()
        };
        let tokenizer = Arc::new(Tokenizer::new(&config, 100_000, &ParserFlags::default()).unwrap());
        Self { tokenizer, compiler: GrammarCompiler::new(VOCAB_SIZE as u32) }
    }

    fn constrain(&self, grammar: Option<Grammar>, opening: Option<Opening>) -> Result<Constraint, String> {
        let any = Limit { max: 1_000_000, flag: "" };
        let limits = Limits {
            body_bytes: any,
            json_depth: any,
            json_values: any,
            prompts: any,
            pooled_inputs: any,
            choices: any,
            best_of: any,
            messages: any,
            tools: any,
            stops: any,
            stop_bytes: any,
            top_tokens: any,
            biases: any,
            grammar_bytes: any,
            grammars: true,
            grammar_cost: any,
            template_steps: 0,
            client_timeout: Duration::ZERO,
        };
        let matchers = grammar.map(|grammar| self.compiler.compile(&grammar, opening, &self.tokenizer, &limits));
        let matchers = matchers.transpose().map_err(|error| error.to_string())?.unwrap_or_default();
        Ok(Constraint::new(matchers, self.tokenizer.clone(), VOCAB_SIZE, opening, &[]).unwrap())
    }

    /// A random answer, if it ends soon.
    fn sample(&self, mut constraint: Constraint, random: &mut StdRng) -> Option<String> {
        let mut bytes = Vec::new();
        for _ in 0..1500 {
            let allowed = constraint.mask().unwrap().unwrap().to_list();
            // Going on with a closing tag is the only way out of a string without quotes.
            let wanted: Vec<_> =
                allowed.iter().copied().filter(|&id| id > 255 || b"\"]}),".contains(&(id as u8))).collect();
            let from = if !wanted.is_empty() && random.random_bool(0.3) { &wanted } else { &allowed };
            let token = from[random.random_range(0..from.len())];
            if token == EOS {
                return Some(String::from_utf8(bytes).unwrap());
            }
            bytes.extend(&self.tokenizer.token_bytes()[token as usize]);
            constraint.accept_token(token).unwrap();
        }
        None
    }
}

/// The constraint after `text`, if it allows each byte.
fn after(constraint: &Constraint, text: &str) -> Option<Constraint> {
    let mut constraint = constraint.clone();
    for byte in text.bytes() {
        constraint.mask().unwrap().is_none_or(|mask| mask.is_allowed(byte.into())).then_some(())?;
        constraint.accept_token(byte.into()).unwrap();
    }
    Some(constraint)
}

fn allows(constraint: &Constraint, text: &str) -> bool {
    after(constraint, text).is_some_and(|mut end| end.mask().unwrap().is_none_or(|mask| mask.is_allowed(EOS)))
}

fn calls(mode: CallMode, strict: bool) -> Option<Grammar> {
    let copy =
        |function: &Function| Function { name: function.name.clone(), parameters: function.parameters.clone(), strict };
    Some(Grammar::ToolCalls(ToolCalls { functions: functions().iter().map(copy).collect(), mode, parallel: true }))
}

fn schema(schema: Value, strict: bool) -> Option<Grammar> {
    Some(Grammar::Schema { schema, strict })
}

fn opening(format: ReasoningFormat, start: Start, budget: Option<usize>) -> Option<Opening> {
    Some(Opening { format, start, budget })
}

#[test]
fn forced_and_strict_calls_are_constrained_in_each_syntax() {
    for (_, example) in examples() {
        let model = Model::new(&template_for(example));
        let required = model.constrain(calls(CallMode::Required, false), None).unwrap();
        let strict = model.constrain(calls(CallMode::Auto, true), None).unwrap();
        let with_text = format!("Let me see. {example}");
        assert!(allows(&required, example) && !allows(&required, &with_text), "{example}");
        assert!([example, &with_text, "No call <here>."].iter().all(|text| allows(&strict, text)), "{example}");
        let (head, tail) = example.split_at(example.find("days").unwrap());
        for wrong in [example.replace("days", "daze"), head.to_owned() + &tail.replacen('3', "x", 1)] {
            assert!(!allows(&required, &wrong) && !allows(&strict, &wrong), "{wrong}");
        }
    }
}

#[test]
fn whatever_a_grammar_allows_is_read_as_calls_that_fit() {
    let properties = json!({
        "a": {"enum": ["x", "7"]},
        "b": {"type": ["string", "null"], "maxLength": 2},
        "c": {"type": "array", "items": {"$ref": "#/$defs/c"}},
        "d": {"type": "string", "pattern": "^[0-9]{2}$"},
    });
    let c = json!({"type": "object", "properties": {"e": {"type": "boolean"}}, "required": ["e"]});
    let parameters = json!({"type": "object", "properties": properties, "required": ["a", "d"], "$defs": {"c": c}});
    let functions: Arc<[_]> = [Function { name: "f".into(), parameters, strict: true }].into();
    let mut random = StdRng::seed_from_u64(0);
    for (syntax, example) in examples() {
        let model = Model::new(&template_for(example));
        let grammar =
            Grammar::ToolCalls(ToolCalls { functions: functions.clone(), mode: CallMode::Required, parallel: true });
        let constraint = model.constrain(Some(grammar), None).unwrap();
        let answers: Vec<_> = (0..4).filter_map(|_| model.sample(constraint.clone(), &mut random)).collect();
        assert!(!answers.is_empty(), "{example}");
        for answer in answers {
            let (text, found) = read(ToolCallParser::new(functions.clone(), &[syntax], true), &[&answer]);
            assert!(text.is_empty() && !found.is_empty(), "{answer}");
            for (_, arguments) in found {
                let call: Value = serde_json::from_str(&arguments).expect(&answer);
                let fits = ["x", "7"].iter().any(|a| call["a"] == *a)
                    && (call["b"].is_null() || call["b"].as_str().is_some_and(|b| b.chars().count() <= 2))
                    && call
                        .get("c")
                        .is_none_or(|c| c.as_array().is_some_and(|c| c.iter().all(|item| item["e"].is_boolean())))
                    && call["d"].as_str().is_some_and(|d| d.len() == 2);
                assert!(fits, "{answer}\n{arguments}");
            }
        }
    }
}

#[test]
fn tools_with_a_response_format_allow_a_call_or_the_answer_even_if_both_start_alike() {
    let call = r#"{"name": "tide", "parameters": {"port": "29200"}}"#;
    let format = schema(json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}), true);
    let either =
        Model::new(&template_for(call)).constrain(calls(CallMode::Or(Arc::new(format.unwrap())), false), None).unwrap();
    assert_eq!(
        [call, r#"{"n": 1}"#, r#"{"n": "a"}"#, "Hello"].map(|text| allows(&either, text)),
        [true, true, false, false]
    );
}

#[test]
fn a_grammar_holds_for_the_answer_and_not_for_the_reasoning() {
    let model = Model::new("");
    for &format in FORMATS {
        let constraint = model
            .constrain(schema(json!({"const": 42}), false), opening(format, Start::BeforeReasoning, None))
            .unwrap();
        let answer = format.answer_open.first().copied().unwrap_or_default();
        let thoughts = [format.open, "Hm <a>", format.close, format.next_message].concat();
        assert!(
            allows(&constraint, &format!("{thoughts}{answer}42")) && allows(&constraint, &format!("{answer}42")),
            "{thoughts}"
        );
        assert!(
            !allows(&constraint, &format!("{thoughts}{answer}43"))
                && !allows(&constraint, &format!("{}Hm", format.open))
        );
    }
    let opened =
        model.constrain(schema(json!({"const": 42}), false), opening(THINK, Start::InReasoning, None)).unwrap();
    let straddles = |text| after(&opened, text).unwrap().mask().unwrap().unwrap().is_allowed(258);
    assert_eq!([straddles("a<b"), straddles("a</think")], [true, false]);
}

#[test]
fn a_budget_closes_the_reasoning_and_lets_the_model_answer() {
    for grammar in [None, schema(json!({"const": 42}), false)] {
        let constraint = Model::new("").constrain(grammar, opening(THINK, Start::BeforeReasoning, Some(3))).unwrap();
        let texts = ["<think>abc</think>42", "<think></think>\n42", "42", "<think>abcd</think>42"];
        assert_eq!(texts.map(|text| allows(&constraint, text)), [true, true, true, false]);
    }
}

#[test]
fn a_special_token_is_no_part_of_a_string() {
    let text = Model::new("").constrain(schema(json!({"type": "string"}), false), None).unwrap();
    let mask = after(&text, "\"").unwrap().mask().unwrap().unwrap();
    assert_eq!([257, 258].map(|id| mask.is_allowed(id)), [false, true]);
}

#[test]
fn everyday_schemas_are_served_and_strict_refuses_only_what_would_go_unenforced() {
    let model = Model::new("");
    let string = |more: &str, value: &str| json!({"type": "string", more: value});
    let map = |names| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}, "$defs": {"e": {"enum": ["a"], "type": "string"}}});
    for (given, is_enforced, right, wrong) in [
        (json!({"type": "array", "items": {"type": "string"}, "uniqueItems": true}), false, r#"["a"]"#, "[1]"),
        (string("pattern", r"^(?!\.)\w+@\w+$"), false, r#""a@b""#, "1"),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), false, "1.5", "true"),
        (string("format", "path"), true, r#""a/b""#, "1"),
        (string("format", "binary"), true, r#""a""#, "1"),
        (
            string("format", "uuid4"),
            true,
            r#""01234567-89ab-4def-8123-456789abcdef""#,
            r#""01234567-89ab-1def-8123-456789abcdef""#,
        ),
        (map(json!({"$ref": "#/$defs/e"})), true, r#"{"a": 1}"#, r#"{"b": 1}"#),
        (map(json!({"type": "string"})), true, r#"{"b": 1}"#, r#"{"b": "c"}"#),
        (map(string("pattern", "^a+$")), true, r#"{"aa": 1}"#, r#"{"b": 1}"#),
    ] {
        let constraint = model.constrain(schema(given.clone(), false), None).unwrap();
        assert!(allows(&constraint, right) && !allows(&constraint, wrong), "{given}");
        assert_eq!(model.constrain(schema(given.clone(), true), None).is_ok(), is_enforced, "{given}");
    }
}

#[test]
fn strict_closes_objects_but_not_the_parts_of_one() {
    let model = Model::new("");
    let object = |key: &str| json!({"type": "object", "properties": {key: {"type": "integer"}}, "required": [key]});
    let accepts = |given, strict| allows(&model.constrain(schema(given, strict), None).unwrap(), r#"{"a": 1, "b": 2}"#);
    assert_eq!([accepts(object("a"), false), accepts(object("a"), true)], [true, false]);
    assert!(accepts(json!({"allOf": [{"$ref": "#/$defs/a"}, object("b")], "$defs": {"a": object("a")}}), true));
}

#[test]
fn the_widest_object_and_the_most_strict_tools_that_compile_can_be_answered() {
    let model = Model::new(&template_for(examples().next().unwrap().1));
    let properties: Map<_, _> = (0..990).map(|index| (format!("key_{index}"), json!({"type": "integer"}))).collect();
    let wide = model.constrain(schema(json!({"type": "object", "properties": properties}), false), None).unwrap();
    assert!(allows(&wide, r#"{"key_0": 1, "key_989": 2}"#));

    let function =
        |index| Function { name: format!("tool_{index}"), parameters: functions()[0].parameters.clone(), strict: true };
    let many = Grammar::ToolCalls(ToolCalls {
        functions: (0..128).map(function).collect(),
        mode: CallMode::Auto,
        parallel: true,
    });
    let call = r#"So: <tool_call>{"name": "tool_77", "arguments": {"port": "a"}}</tool_call>"#;
    assert!(allows(&model.constrain(Some(many), None).unwrap(), call));
}

#[test]
fn an_answer_pays_for_the_automaton_that_its_regex_builds() {
    let (model, mut random) = (Model::new(""), StdRng::seed_from_u64(0));
    let mut failure = |regex: &str| {
        let (budget, start) = (MemoryBudget::new(2 << 20), model.constrain(Some(Grammar::Regex(regex.into())), None));
        let state = Account::new(budget.clone()).work(|| Ok(GrammarState::new(start.unwrap()))).unwrap();
        let failure = (0..3000).find_map(|_| {
            state.push(random.random_range(b'a'..=b'b').into());
            state.masks(Vec::new())().err()
        });
        assert!((1..=1 << 20).contains(&budget.used()));
        drop(state);
        assert_eq!(budget.used(), 0);
        failure
    };
    assert_eq!(failure("[ab]*"), None);
    // It has a state for each run of 21 letters.
    assert!(failure("[ab]*a[ab]{20}").unwrap().contains("--max-request-memory"));
}
