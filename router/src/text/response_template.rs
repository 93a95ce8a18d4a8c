//! A checkpoint's `response_template`: its own description of its answers, as transformers' `parse_response` reads it.

use std::sync::Arc;

use onig::{Regex, RegexOptions, Region, SearchOptions};
use serde_json::{Map, Value, json};

use super::pattern::partial_len;
use super::reasoning::ReasoningFormat;
use super::tool_calls::formats::PYTHON_LIST;
use super::tool_calls::values::Schema;
use super::tool_calls::{CallEvent, ToolCallParser, parse_literal};
use crate::types::Function;

const CONTENT_PARSERS: [&str; 8] =
    ["text", "int", "float", "bool", "json", "xml-inline", "kv-lines", "python-call-list"];

#[derive(Default)]
pub struct ResponseTemplate {
    /// `None` unless plain text opens and closes it.
    pub reasoning: Option<ReasoningFormat>,
    pub calls: Option<CallField>,
}

/// The `tool_calls` field.
pub struct CallField {
    spec: Value,
    open: Regex,
    close: Option<Regex>,
    tag: Option<Regex>,
    /// The text that every call starts with. It may be empty.
    trigger: String,
}

impl ResponseTemplate {
    pub fn new(json: &str) -> Result<Self, String> {
        let template: Value = serde_json::from_str(json).map_err(|error| error.to_string())?;
        if template.get("version").is_some_and(|version| version != 1) {
            return Err(format!("its version is {}, and only 1 is known", template["version"]));
        }
        let fields = &template["fields"];
        let thoughts = ["reasoning_content", "thinking", "reasoning"].iter().find_map(|name| fields.get(name));
        // Once for each model that is loaded.
        let marker =
            |field: &Value, key| Some(&*leading_text(&pattern(field, key)?).leak()).filter(|text| !text.is_empty());
        let list = |key| {
            fields.get("content").filter(|field| pattern(field, "open").is_some()).and_then(|field| marker(field, key))
        };
        let reasoning = thoughts.and_then(|field| {
            let [answer_open, answer_close] = ["open", "close"].map(|key| &*Vec::from_iter(list(key)).leak());
            let tags = ReasoningFormat::tags("response_template", marker(field, "open")?, marker(field, "close")?);
            Some(ReasoningFormat { answer_open, answer_close, ..tags })
        });
        Ok(Self { reasoning, calls: fields.get("tool_calls").map(CallField::new).transpose()? })
    }
}

/// The regex of a field's `open` or `close`, however it is given.
fn pattern(field: &Value, key: &str) -> Option<String> {
    match &field[key] {
        Value::String(text) => Some(regex::escape(text)),
        Value::Array(texts) => {
            let mut texts: Vec<_> = texts.iter().filter_map(Value::as_str).collect();
            texts.sort_by_key(|text| std::cmp::Reverse(text.len()));
            Some(texts.into_iter().map(regex::escape).collect::<Vec<_>>().join("|"))
        }
        _ => field[format!("{key}_pattern")].as_str().map(Into::into),
    }
}

/// The text that every match of a regex starts with, white space aside.
fn leading_text(pattern: &str) -> String {
    let pattern = [r"\s*", r"\n?"].iter().fold(pattern, |rest, space| rest.trim_start_matches(space));
    let (mut text, mut characters, mut depth, mut is_leading) = (String::new(), pattern.chars(), 0, true);
    while let Some(character) = characters.next() {
        let plain = match character {
            '\\' => characters.next().filter(|next| !next.is_alphanumeric()),
            '|' if depth == 0 => return String::new(),
            '(' | ')' => {
                depth += if character == '(' { 1 } else { -1 };
                None
            }
            '?' | '*' | '{' if is_leading => text.pop().and(None),
            _ => Some(character).filter(|plain| !"[.+^$".contains(*plain)),
        };
        is_leading &= plain.is_some();
        text.extend(plain.filter(|_| is_leading));
    }
    text.trim().into()
}

fn compile(pattern: &str) -> Result<Regex, String> {
    // Oniguruma's name for a dot that matches a line break.
    Regex::with_options(pattern, RegexOptions::REGEX_OPTION_MULTILINE, onig::Syntax::python())
        .map_err(|error| format!("the regex {pattern} is invalid: {error}"))
}

/// The first match from `from` on. Its named groups join `captures`.
fn search(regex: &Regex, text: &str, from: usize, captures: &mut Map<String, Value>) -> Option<(usize, usize)> {
    let mut region = Region::new();
    let options = SearchOptions::SEARCH_OPTION_NONE;
    regex.search_with_param(text, from, text.len(), options, Some(&mut region), Default::default()).ok()??;
    regex.foreach_name(|name, groups| {
        let found = groups.iter().find_map(|&group| region.pos(group as usize));
        captures.extend(found.map(|(start, end)| (name.into(), text[start..end].into())));
        true
    });
    region.pos(0)
}

impl CallField {
    fn new(spec: &Value) -> Result<Self, String> {
        let open = pattern(spec, "open").ok_or("`tool_calls` has no `open` or `open_pattern`")?;
        if spec["content"].as_str().is_some_and(|name| !CONTENT_PARSERS.contains(&name)) {
            return Err(format!("the content parser {} is unknown", spec["content"]));
        }
        Ok(Self {
            spec: spec.clone(),
            open: compile(&open)?,
            close: pattern(spec, "close").as_deref().map(compile).transpose()?,
            tag: spec["content_args"]["tag_pattern"].as_str().map(compile).transpose()?,
            trigger: leading_text(&open),
        })
    }

    /// Its patterns without their escapes. A special token in them has to reach the parser as text.
    pub fn markup(&self) -> String {
        self.spec.to_string().replace('\\', "")
    }

    /// The text and the calls in a whole answer. A region that gives no call to an offered tool stays text.
    pub fn parse(&self, text: &str, functions: &Arc<[Function]>) -> Vec<CallEvent> {
        let (mut events, mut read) = (Vec::new(), 0);
        loop {
            let mut captures = Map::new();
            let Some((start, body)) = search(&self.open, text, read, &mut captures) else { break };
            let close = self.close.as_ref().and_then(|close| search(close, text, body, &mut captures));
            let (body_end, end) = close.unwrap_or((text.len(), text.len()));
            if end == read {
                break;
            }
            let calls = self.calls(&text[body..body_end], captures, functions);
            let before = if calls.is_some() { text[read..start].trim_end() } else { &text[read..end] };
            events.extend((!before.is_empty()).then(|| CallEvent::Text(before.into())));
            events.extend(calls.into_iter().flatten());
            read = end;
        }
        let rest = if events.last() == Some(&CallEvent::End) { text[read..].trim_start() } else { &text[read..] };
        events.extend((!rest.is_empty()).then(|| CallEvent::Text(rest.into())));
        events
    }

    fn calls(&self, body: &str, captures: Map<String, Value>, functions: &Arc<[Function]>) -> Option<Vec<CallEvent>> {
        let (parser, options) = (self.spec["content"].as_str().unwrap_or("text"), &self.spec["content_args"]);
        let content = self.content(parser, options, body, functions)?;
        let transform = |more: Map<String, Value>| {
            fill(&self.spec["transform"], &captures.clone().into_iter().chain(more).collect())
        };
        let value = match content {
            content if self.spec["transform"].is_null() => content,
            Value::Array(items) if self.spec["transform_each"] == true => {
                items.into_iter().map(|item| transform(item.as_object()?.clone())).collect::<Option<_>>()?
            }
            content => transform(Map::from_iter([("content".into(), content)]))?,
        };
        let is_typed = ["json", "python-call-list"].contains(&parser) || options.get("value_parser_by").is_some();
        let mut events = Vec::new();
        for call in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
            let call = call.get("function").unwrap_or(call);
            let function = functions.iter().find(|function| call["name"] == function.name)?;
            let mut arguments = call.get("arguments").map_or(Some(Map::new()), |given| given.as_object().cloned())?;
            for (key, value) in &mut arguments {
                let schema = Schema::new(&function.parameters).property(key);
                let types = schema.types();
                if let Some(text) =
                    value.as_str().filter(|_| !(types.is_empty() || is_typed && types.contains(&"string")))
                {
                    *value = serde_json::from_str(&schema.to_json(text)).ok()?;
                }
            }
            let arguments = Value::from(arguments).to_string();
            events.extend([CallEvent::Start(function.name.clone()), CallEvent::Arguments(arguments), CallEvent::End]);
        }
        Some(events).filter(|events| !events.is_empty())
    }

    fn content(&self, parser: &str, options: &Value, text: &str, functions: &Arc<[Function]>) -> Option<Value> {
        let strip = |text: &str| if options["strip"] == false { text.to_owned() } else { text.trim().to_owned() };
        let inner = |parser: &Value, text: &str| match parser {
            Value::Null => Some(text.into()),
            // Tags in tags would need a pattern of their own.
            _ if parser["name"] == "xml-inline" => None,
            _ => self.content(parser["name"].as_str().unwrap_or("text"), &parser["args"], text, functions),
        };
        match parser {
            "int" | "float" => serde_json::from_str(text).ok().filter(Value::is_number),
            "bool" => Some(["true", "1"].contains(&&*text.trim().to_lowercase()).into()),
            "json" => {
                let delimiters = options["string_delims"].as_array().into_iter().flatten();
                let quoted = delimiters.fold(text.to_owned(), |text, pair| quote(&text, pair));
                parse_literal(&quoted).or_else(|| (options["allow_non_json"] == true).then(|| strip(text).into()))
            }
            "kv-lines" => {
                let lines = text.split(options["line_sep"].as_str().unwrap_or("\n"));
                let pairs = lines.filter_map(|line| line.split_once(options["kv_sep"].as_str().unwrap_or(":")));
                pairs.map(|(key, value)| Some((strip(key), inner(&options["value_parser"], &strip(value))?))).collect()
            }
            "xml-inline" => {
                let (mut members, mut read) = (Vec::<(String, Vec<Value>)>::new(), 0);
                let mut groups = Map::new();
                while let Some((_, end)) =
                    search(self.tag.as_ref()?, text, read, &mut groups).filter(|&(_, end)| end > read)
                {
                    let groups = Value::from(std::mem::take(&mut groups));
                    let by = &options["value_parser_by"];
                    let chosen = by["group"].as_str().and_then(|group| by["parsers"].get(groups[group].as_str()?));
                    let value = inner(
                        chosen.unwrap_or(&options["value_parser"]),
                        groups["value"].as_str().unwrap_or_default(),
                    )?;
                    match members
                        .iter_mut()
                        .find(|(key, _)| groups["key"] == **key && options["merge_duplicates"] == true)
                    {
                        Some((_, values)) => values.push(value),
                        None => members.push((groups["key"].as_str()?.into(), vec![value])),
                    }
                    read = end;
                }
                let member = |(key, mut values): (String, Vec<Value>)| {
                    (key, if values.len() == 1 { values.remove(0) } else { values.into() })
                };
                Some(members.into_iter().map(member).collect())
            }
            "python-call-list" => {
                let mut parser = ToolCallParser::new(functions.clone(), &[PYTHON_LIST], false);
                let call = |events: &[CallEvent]| match events {
                    [CallEvent::Start(name), CallEvent::Arguments(arguments), CallEvent::End] => {
                        Some(json!({"name": name, "arguments": serde_json::from_str::<Value>(arguments).ok()?}))
                    }
                    _ => None,
                };
                parser.push(text).chunks(3).map(call).collect()
            }
            _ => Some(strip(text).into()),
        }
    }
}

/// With what stands between a `pair` of delimiters as a JSON string.
fn quote(mut text: &str, pair: &Value) -> String {
    let (open, close, mut out) =
        (pair[0].as_str().unwrap_or_default(), pair[1].as_str().unwrap_or_default(), String::new());
    while let Some((before, rest)) = text.split_once(open).filter(|_| !open.is_empty()) {
        let Some((inside, after)) = rest.split_once(close) else { break };
        out.extend([before, &Value::from(inside).to_string()]);
        text = after;
    }
    out + text
}

/// `transform`, with each `{name.key}` replaced from `scope`.
fn fill(transform: &Value, scope: &Value) -> Option<Value> {
    match transform {
        Value::Object(members) => members.iter().map(|(key, value)| Some((key.clone(), fill(value, scope)?))).collect(),
        Value::Array(items) => items.iter().map(|item| fill(item, scope)).collect(),
        _ => match transform.as_str().and_then(|text| text.strip_prefix('{')?.strip_suffix('}')) {
            Some(path) => path.split('.').try_fold(scope, |value, key| value.get(key)).cloned(),
            None => Some(transform.clone()),
        },
    }
}

/// Passes text on until a call may begin. A regex cannot say whether it will match more text, so the rest waits.
pub struct DeclaredCallParser {
    field: Arc<CallField>,
    functions: Arc<[Function]>,
    held: String,
    is_triggered: bool,
}

impl DeclaredCallParser {
    pub fn new(field: Arc<CallField>, functions: Arc<[Function]>) -> Self {
        Self { field, functions, held: String::new(), is_triggered: false }
    }

    /// The text that is certain by now.
    pub fn push(&mut self, text: &str) -> String {
        self.held += text;
        if self.is_triggered {
            return String::new();
        }
        let found = self.held.find(&self.field.trigger);
        self.is_triggered = found.is_some();
        let end = found.unwrap_or_else(|| self.held.len() - partial_len(&self.held, &self.field.trigger));
        self.held.drain(..self.held[..end].trim_end().len()).collect()
    }

    /// `end` is the token that has ended the turn, which a closing pattern may include.
    pub fn finish(&mut self, end: &str) -> Vec<CallEvent> {
        let mut events = self.field.parse(&(std::mem::take(&mut self.held) + end), &self.functions);
        if let Some(CallEvent::Text(text)) = events.last_mut() {
            text.truncate(text.strip_suffix(end).unwrap_or(text).len());
        }
        events
    }
}

#[cfg(test)]
mod tests {
    use super::super::tool_calls::tests::functions;
    use super::*;

    #[test]
    fn each_content_parser_gives_the_call_and_only_the_text_before_it_streams() {
        let named = json!({"type": "function", "function": {"name": "{name}", "arguments": "{content}"}});
        let open = r"\s*@@(?P<name>\w+)\s";
        for (field, written) in [
            (
                json!({"open": "@@", "close": ";;", "content": "json", "transform": {"function": {"name": "{content.f}", "arguments": "{content.a}"}}}),
                r#"@@{"f": "tide", "a": {"port": "7", "days": "3"}};;"#,
            ),
            (
                json!({"open_pattern": open, "content": "json", "content_args": {"unquoted_keys": true, "string_delims": [["«", "»"]]}, "transform": named}),
                "@@tide {port:«7»,days:3}",
            ),
            (
                json!({"open_pattern": open, "close_pattern": r"!(?=</s>)", "content": "kv-lines", "transform": named}),
                "@@tide port: 7\ndays: 3!",
            ),
            (
                json!({"open_pattern": open, "close": [";;", ";"], "content": "xml-inline", "content_args": {"tag_pattern": r"<(?P<key>\w+)>\s*(?P<value>.*?)\s*</>"}, "transform": named}),
                "@@tide <port>\n7\n</><days>3</>;;",
            ),
            (
                json!({"open": "@@", "close": "</s>", "content": "python-call-list", "transform_each": true, "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}}),
                "@@[tide(port='7', days=3)]",
            ),
        ] {
            let template = ResponseTemplate::new(&json!({"fields": {"tool_calls": field}}).to_string()).unwrap();
            let mut parser = DeclaredCallParser::new(Arc::new(template.calls.unwrap()), functions());
            let streamed: String =
                format!("A @ b.\n{written}").split_inclusive(|_| true).map(|piece| parser.push(piece)).collect();
            let mut events =
                parser.finish(if field["close"].is_null() && field["close_pattern"].is_null() { "" } else { "</s>" });
            events.retain(|event| *event != CallEvent::Text(String::new()));
            let call = [
                CallEvent::Start("tide".into()),
                CallEvent::Arguments(r#"{"port":"7","days":3}"#.into()),
                CallEvent::End,
            ];
            assert_eq!((&*streamed, &*events), ("A @ b.", &call[..]), "{written}");
        }
    }

    #[test]
    fn a_regexs_leading_text_is_what_every_match_starts_with() {
        let patterns = [r"\s*<\|call>(?P<name>a|b)", r"</think>\s*", "abc?", "a|b", r"(?=x)y"];
        assert_eq!(patterns.map(leading_text), ["<|call>", "</think>", "ab", "", ""]);
    }
}
