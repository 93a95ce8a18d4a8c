//! Turns what a request asks for into llguidance's grammars, with the model's markup around the answer.

use llguidance::api::TopLevelGrammar;

use super::calls::CallGrammar;
use super::lark::{ANY_TEXT, Lark, literal, one_of, regex};
use super::schema::{Rules, cost, prepare, with_options};
use crate::config::Limits;
use crate::text::reasoning::Start;
use crate::text::{ChatFormat, Opening};
use crate::types::{CallMode, Function, Grammar, ToolCalls, ValidationError};

pub struct Source<'a> {
    pub format: &'a ChatFormat,
    /// `None` outside chat.
    pub opening: Option<Opening>,
    pub limits: &'a Limits,
    /// What is not enforced.
    pub dropped: Vec<String>,
}

impl Source<'_> {
    /// An answer follows one of them. They are apart because a call and a JSON answer may start alike, and one
    /// grammar's lexer would commit to the longer.
    pub fn grammars(&mut self, grammar: &Grammar) -> Result<Vec<TopLevelGrammar>, ValidationError> {
        let mut lark = Lark::default();
        let (answer, is_text) = match grammar {
            Grammar::Schema { schema, strict } => {
                self.limits.grammar_cost.check("a schema's cost", cost(schema))?;
                let schema = with_options(
                    prepare(schema, Rules { strict: *strict, closed: *strict }, &mut self.dropped)?,
                    *strict,
                );
                self.limits.grammar_cost.check("a schema's cost", cost(&schema))?;
                if self.before_answer(&mut Lark::default(), true).trim().is_empty() {
                    return Ok(vec![TopLevelGrammar::from_json_schema(schema)]);
                }
                (lark.rule(&format!("%json {schema}")), true)
            }
            Grammar::Regex(pattern) => (lark.rule(&regex(pattern)), true),
            Grammar::ToolCalls(calls @ ToolCalls { mode: CallMode::Auto, .. }) => {
                let (functions, mut triggered) = (self.functions(calls)?, Vec::new());
                for syntax in self.format.expected_syntaxes() {
                    let max_bytes = self.limits.grammar_bytes;
                    triggered
                        .extend(CallGrammar { lark: &mut lark, syntax, functions: &functions, max_bytes }.triggered()?);
                }
                return Ok(vec![TopLevelGrammar::from_lark(
                    lark.finish(&format!("{}* {ANY_TEXT}", one_of(triggered))),
                )]);
            }
            Grammar::ToolCalls(calls) => {
                let (syntax, functions) = (self.format.forced_syntax(&calls.mode), &self.functions(calls)?);
                let mut grammar =
                    CallGrammar { lark: &mut lark, syntax, functions, max_bytes: self.limits.grammar_bytes };
                (grammar.forced(calls.parallel)?, false)
            }
        };
        let before = self.before_answer(&mut lark, is_text);
        let mut grammars = vec![TopLevelGrammar::from_lark(lark.finish(&format!("{before} {answer}")))];
        if let Grammar::ToolCalls(ToolCalls { mode: CallMode::Or(answer), .. }) = grammar {
            grammars.extend(self.grammars(answer)?);
        }
        Ok(grammars)
    }

    fn functions(&mut self, calls: &ToolCalls) -> Result<Vec<Function>, ValidationError> {
        let enforced = |function: &&Function| function.strict || !matches!(calls.mode, CallMode::Auto);
        let total = |functions: &[Function]| {
            functions.iter().filter(enforced).map(|function| cost(&function.parameters)).fold(0, usize::saturating_add)
        };
        self.limits.grammar_cost.check("a schema's cost", total(&calls.functions))?;
        let ready = |function: &Function| {
            let mut parameters = function.parameters.clone();
            parameters["type"] = "object".into();
            // A function that names no parameters has none.
            if parameters["properties"].as_object().is_some_and(|listed| listed.is_empty())
                && parameters.get("additionalProperties").is_none()
            {
                parameters["additionalProperties"] = false.into();
            }
            if enforced(&function) {
                parameters = prepare(&parameters, Rules { strict: function.strict, closed: true }, &mut self.dropped)?;
            }
            Ok(Function { name: function.name.clone(), parameters, strict: function.strict })
        };
        let functions = calls.functions.iter().map(ready).collect::<Result<Vec<_>, ValidationError>>()?;
        self.limits.grammar_cost.check("a schema's cost", total(&functions))?;
        Ok(functions)
    }

    /// The reasoning, if there may be any, and for `is_text` what opens an answer's text.
    fn before_answer(&self, lark: &mut Lark, is_text: bool) -> String {
        let Some(Opening { format, start, .. }) = self.opening else { return String::new() };
        let gap = if format.next_message.is_empty() { regex(r"\n{1,2}") + "?" } else { literal(format.next_message) };
        let mut thoughts =
            |before: &str| format!("{} {gap}", lark.lazy(&format!("{before} {ANY_TEXT} {}", literal(format.close))));
        let reasoning = match start {
            Start::InReasoning => thoughts(""),
            Start::BeforeReasoning => format!("({})?", thoughts(&regex(&format!("\n?{}", regex::escape(format.open))))),
            Start::BeforeAnswer => String::new(),
            Start::InAnswer => return String::new(),
        };
        match is_text && !format.answer_open.is_empty() {
            true => format!("{reasoning} {}", one_of(format.answer_open.iter().map(|open| literal(open)))),
            false => reasoning,
        }
    }
}
