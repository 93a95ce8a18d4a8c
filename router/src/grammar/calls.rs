//! The grammar of tool calls in a model's own syntax.

use serde_json::{Map, Value, json};

use super::lark::{ANY_TEXT, Fill, Lark, literal, one_of, regex};
use super::schema::with_options;
use crate::config::Limit;
use crate::text::pattern::{Pattern, Piece};
use crate::text::tool_calls::syntax::{Arguments, GEMMA_QUOTE, Syntax, Tags};
use crate::text::tool_calls::values::Schema;
use crate::types::{Function, ValidationError};

/// Gemma's notation is followed so deep. Below that comes JSON, which the parser reads too.
const MAX_GEMMA_DEPTH: usize = 4;

/// `functions` have schemas that `schema::prepare` has readied.
pub struct CallGrammar<'a> {
    pub lark: &'a mut Lark,
    pub syntax: Syntax,
    pub functions: &'a [Function],
    /// Of the grammar, since a schema with references is copied for each of its properties.
    pub max_bytes: Limit,
}

type Rule = Result<String, ValidationError>;

struct Property<'a> {
    key: &'a str,
    schema: Schema<'a>,
    required: bool,
}

impl CallGrammar<'_> {
    /// One call, or with `parallel` one or more.
    pub fn forced(&mut self, parallel: bool) -> Rule {
        let Syntax { open, heads, close, separator, end, .. } = self.syntax;
        let (mut first, mut later) = (Vec::new(), Vec::new());
        let close = if self.syntax.arguments == Arguments::JsonMember { ["}", close] } else { ["", close] };
        for function in self.functions {
            let arguments = self.arguments(function)?;
            let fill = Fill { name: &function.name, ..Fill::default() };
            // What comes before a call is part of its terminal, since both may start with the same line break.
            let call = |before: &[&'static str], is_first: bool| {
                let spelled = heads.iter().map(|&head| {
                    let pieces = Pattern::new(&[before, &[head]].concat()).0;
                    let is_break =
                        |piece: &&Piece| is_first && matches!(piece, Piece::Space(space) if space.contains('\n'));
                    fill.regex(&pieces[pieces.iter().take_while(is_break).count()..])
                });
                format!("{} {arguments}", regex(&spelled.collect::<Vec<_>>().join("|")))
            };
            first.push(call(&[open], true));
            later.extend(separator.filter(|_| parallel).map(|separator| call(&[close[0], close[1], separator], false)));
        }
        let more = if later.is_empty() { String::new() } else { one_of(later) + "*" };
        let end = regex(&Fill::default().regex(&Pattern::new(&[close[0], close[1], end]).0));
        Ok(self.lark.rule(&format!("{} {more} {end}", one_of(first))))
    }

    /// Any text up to the head of a call to a strict function, and then its arguments.
    pub fn triggered(&mut self) -> Result<Vec<String>, ValidationError> {
        let Syntax { open, heads, close, separator, arguments: kind, .. } = self.syntax;
        let brace = if kind == Arguments::JsonMember { "}~" } else { "" };
        let starts = |head| {
            [Pattern::new(&[open, head]), Pattern::new(&[brace, close, "~", separator.unwrap_or(open), "~", head])]
        };
        let starts: Vec<_> = heads.iter().flat_map(|&head| starts(head)).collect();
        // Nothing shows that such a name has ended, so the grammar begins before it, and for every function.
        let ends_with_name = starts[0].trimmed().last() == Some(&Piece::Name);
        let trigger = |lark: &mut Lark, name| {
            let fill = Fill { name, loose: true, ..Fill::default() };
            let spelled: Vec<_> = starts.iter().map(|start| fill.regex(start.trimmed())).collect();
            lark.lazy(&format!("{ANY_TEXT} {}", regex(&spelled.join("|"))))
        };
        let shared = ends_with_name.then(|| trigger(self.lark, ""));
        // A JSON value does not take white space before it, and the others need to see what ends them.
        let (before, after) = match kind {
            Arguments::Json | Arguments::JsonMember => (regex(r"[ \n]") + "?", String::new()),
            Arguments::Tags(_) => (String::new(), regex(&Fill::default().regex(&Pattern::new(&[close]).0))),
            Arguments::Python | Arguments::Gemma => Default::default(),
        };
        let mut calls = Vec::new();
        for function in self.functions.iter().filter(|function| function.strict || ends_with_name) {
            let head = match &shared {
                Some(shared) => format!("{shared} {}", literal(&function.name)),
                None => trigger(self.lark, &function.name),
            };
            let arguments = if function.strict {
                format!("{before} {} {after}", self.arguments(function)?)
            } else {
                regex(r"[ \n<{]")
            };
            calls.push(format!("{head} {arguments}"));
        }
        Ok(calls)
    }

    fn arguments(&mut self, function: &Function) -> Rule {
        let (schema, strict) = (Schema::new(&function.parameters), function.strict);
        let body = match self.syntax.arguments {
            Arguments::Json | Arguments::JsonMember => self.json(schema, strict)?,
            Arguments::Python => {
                self.members(schema, strict, ", ", |this, key, schema| {
                    Ok(format!(
                        "{} {}",
                        key.map_or(regex(r"\w{1,64}="), |key| literal(&format!("{key}="))),
                        this.json(schema, strict)?
                    ))
                })? + &literal(")")
            }
            Arguments::Gemma => self.gemma_object(schema, strict, 0)?,
            Arguments::Tags(tags) => {
                self.members(schema, strict, "", |this, key, schema| this.tag(tags, key, schema, strict))?
            }
        };
        Ok(self.lark.rule(&body))
    }

    /// An object's members in the schema's order. `member` gets no key for one that the model chooses.
    fn members(
        &mut self,
        schema: Schema,
        strict: bool,
        separator: &str,
        member: impl Fn(&mut Self, Option<&str>, Schema) -> Rule,
    ) -> Rule {
        let (object, separator) = (object_of(schema, strict)?, literal(separator));
        let mut properties = properties(Schema { node: object, ..schema });
        if self.syntax.arguments == Arguments::Gemma {
            // As its template writes them.
            properties.sort_by_key(|property| property.key.to_lowercase());
        }
        let names_keys = matches!(self.syntax.arguments, Arguments::Tags(tags) if tags.close.contains("$key"));
        if properties.is_empty() && object["additionalProperties"] != false && !names_keys {
            let any = member(self, None, schema.property(""))?;
            return Ok(format!("({any} ({separator} {any})*)? "));
        }
        // From the last property back: what may follow if none has been written yet, and if one has.
        let (mut first, mut later) = (String::new(), String::new());
        for Property { key, schema, required } in properties.into_iter().rev() {
            let body = member(self, Some(key), schema)?;
            let own = self.lark.rule(&body);
            first = self.lark.rule(&match (required, first.is_empty()) {
                (true, _) => format!("{own} {later}"),
                (false, true) => format!("{own}?"),
                (false, false) => format!("{own} {later} | {first}"),
            });
            later = self.lark.rule(&format!("({separator} {own}){} {later}", if required { "" } else { "?" }));
        }
        Ok(first + " ")
    }

    fn tag(&mut self, tags: Tags, key: Option<&str>, schema: Schema, strict: bool) -> Rule {
        let (pattern, close) = (Pattern::new(&[tags.open]), tags.close.replace("$key", key.unwrap_or_default()));
        let open = |kind: &str| Fill { key, kind, ..Fill::default() }.regex(&pattern.0) + tags.padding;
        let (end, types) = (format!("{}{close}", tags.padding), schema.types());
        // A value with no type is most often text.
        if !schema.is_bare_text() && !types.is_empty() {
            // The type must not say that the value is text without quotes.
            let named = types.iter().map(|&name| match name {
                "string" => "object".into(),
                "integer" => "integer|number".into(),
                name => regex::escape(name),
            });
            let kind = tags.other_type.map_or_else(|| named.collect::<Vec<_>>().join("|"), String::from);
            return Ok(format!("{} {} {}", regex(&open(&kind)), self.json(schema, strict)?, literal(&end)));
        }
        let text = self.text(schema, &close, &end);
        let mut options = vec![format!("{} {text}", regex(&open(tags.string_type)))];
        if schema.types().contains(&"null") {
            let null = self.lark.terminal(&literal(&format!("null{end}")));
            options.push(format!("{} {null}", regex(&open(tags.other_type.unwrap_or("null")))));
        }
        Ok(one_of(options))
    }

    /// A string without quotes or escapes, which does not hold `close`, and then `end`.
    fn text(&mut self, schema: Schema, close: &str, end: &str) -> String {
        let of = |option: &Value| {
            let listed = option["enum"].as_array().map(Vec::as_slice).or(option.get("const").map(std::slice::from_ref));
            let bound = |key| option[key].as_u64().map(|length| length.to_string());
            match listed {
                Some(values) => values.iter().filter_map(Value::as_str).map(regex::escape).collect(),
                None if option["type"] == "null" => Vec::new(),
                None => vec![format!(
                    "(?s:.){{{},{}}}",
                    bound("minLength").unwrap_or("0".into()),
                    bound("maxLength").unwrap_or_default()
                )],
            }
        };
        let options: Vec<_> = schema.options().into_iter().flat_map(of).collect();
        let allowed = regex(&format!("(?:{})", options.join("|")));
        self.lark.terminal(&format!("({allowed} & ~({ANY_TEXT} {} {ANY_TEXT})) {}", literal(close), literal(end)))
    }

    /// After the opening brace.
    fn gemma_object(&mut self, schema: Schema, strict: bool, depth: usize) -> Rule {
        let member = |this: &mut Self, key: Option<&str>, schema: Schema| {
            let key = key.map_or(regex(r"\w{1,64}:"), |key| literal(&format!("{key}:")));
            Ok(format!("{key} {}", this.gemma_value(schema, strict, depth + 1)?))
        };
        Ok(self.members(schema, strict, ",", member)? + &literal("}"))
    }

    fn gemma_value(&mut self, schema: Schema, strict: bool, depth: usize) -> Rule {
        let (types, options) = (schema.types(), schema.options());
        let has_only = |keys: &[&str]| {
            let is_known =
                |key: &String| keys.contains(&&**key) || ["type", "title", "description", "default"].contains(&&**key);
            depth < MAX_GEMMA_DEPTH && matches!(options[..], [Value::Object(fields)] if fields.keys().all(is_known))
        };
        let body = if schema.is_bare_text() || types.is_empty() {
            let text = format!("{} {}", literal(GEMMA_QUOTE), self.text(schema, GEMMA_QUOTE, GEMMA_QUOTE));
            one_of([text].into_iter().chain(types.contains(&"null").then(|| literal("null"))))
        } else if types == ["array"] && has_only(&["items"]) {
            let item = self.gemma_value(schema.items(), strict, depth + 1)?;
            format!("{} ({item} ({} {item})*)? {}", literal("["), literal(","), literal("]"))
        } else if types == ["object"] && has_only(&["properties", "required", "additionalProperties"]) {
            format!("{} {}", literal("{"), self.gemma_object(schema, strict, depth)?)
        } else {
            self.json(schema, strict)?
        };
        Ok(self.lark.rule(&body))
    }

    /// Each is a document of its own, so a part that has references takes the whole schema along.
    fn json(&mut self, Schema { root, node }: Schema, strict: bool) -> Rule {
        let mut document = if node.is_object() { node.clone() } else { json!({}) };
        if !std::ptr::eq(root, node) && node.to_string().contains("\"$ref\"") {
            document["$defs"] = json!({"root": root});
            move_references(&mut document);
        }
        let rule = self.lark.rule(&format!("%json {}", with_options(document, strict)));
        self.max_bytes.check("a grammar's size", self.lark.bytes())?;
        Ok(rule)
    }
}

fn move_references(schema: &mut Value) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(move_references),
        Value::Object(fields) => fields.iter_mut().for_each(|(key, value)| match value {
            Value::String(path) if key == "$ref" && (path == "#" || path.starts_with("#/")) => {
                path.insert_str(1, "/$defs/root")
            }
            _ => move_references(value),
        }),
        _ => {}
    }
}

/// The one object that `schema` describes.
fn object_of<'a>(schema: Schema<'a>, strict: bool) -> Result<&'a Value, ValidationError> {
    let target = schema.node["$ref"].as_str().and_then(|path| schema.root.pointer(path.strip_prefix('#')?));
    let object = target.unwrap_or(schema.options().first().copied().unwrap_or(schema.node));
    let unenforced = ["anyOf", "oneOf", "allOf", "minProperties", "maxProperties", "patternProperties"];
    match unenforced.iter().find(|key| strict && object.get(key).is_some()) {
        Some(key) => Err(ValidationError::Grammar(format!(
            "`{key}` among a tool's parameters cannot be enforced in this model's syntax; leave it out, or do not set `strict`"
        ))),
        None => Ok(object),
    }
}

fn properties(schema: Schema<'_>) -> Vec<Property<'_>> {
    let required: Vec<_> = schema.node["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let listed = schema.node["properties"].as_object();
    let unlisted = required.iter().copied().filter(|key| !listed.is_some_and(|listed| listed.contains_key(*key)));
    let keys = listed.into_iter().flat_map(Map::keys).map(String::as_str).chain(unlisted);
    let properties = keys.map(|key| Property { key, schema: schema.property(key), required: required.contains(&key) });
    properties.filter(|property| *property.schema.node != false).collect()
}
