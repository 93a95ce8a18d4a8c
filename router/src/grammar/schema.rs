//! Readies a JSON schema for llguidance: closes its objects, and rewrites or drops what cannot be enforced.

use serde_json::{Map, Value, json};

use crate::text::tool_calls::values::Schema;
use crate::types::ValidationError;

/// Between JSON's tokens. Unbounded, a model that is unsure what to write can fill its whole context with it.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,32}";
const UNENFORCED: [&str; 12] = [
    "uniqueItems",
    "propertyNames",
    "not",
    "if",
    "contains",
    "dependentRequired",
    "dependentSchemas",
    "dependencies",
    "unevaluatedProperties",
    "unevaluatedItems",
    "$dynamicRef",
    "$recursiveRef",
];
/// These rule nothing out, or only together with one of the above.
const ANNOTATIONS: [&str; 7] =
    ["then", "else", "minContains", "maxContains", "deprecated", "contentSchema", "$dynamicAnchor"];
const ENFORCED_FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// The rest of those that JSON Schema defines. Any other, such as pydantic's `path`, is only a label.
const UNENFORCED_FORMATS: [&str; 9] = [
    "idn-email",
    "idn-hostname",
    "uri-reference",
    "iri",
    "iri-reference",
    "uri-template",
    "json-pointer",
    "relative-json-pointer",
    "regex",
];
const COMBINATORS: [&str; 4] = ["allOf", "anyOf", "oneOf", "$ref"];

#[derive(Clone, Copy)]
pub struct Rules {
    /// Whether a keyword that cannot be enforced is refused.
    pub strict: bool,
    /// Whether an object that lists properties has no others, unless it says so.
    pub closed: bool,
}

/// What is dropped joins `dropped`.
pub fn prepare(schema: &Value, rules: Rules, dropped: &mut Vec<String>) -> Result<Value, ValidationError> {
    let mut prepared = if *schema == true { json!({}) } else { schema.clone() };
    if !prepared.is_object() {
        return Err(ValidationError::Grammar("a JSON schema must be an object".into()));
    }
    let mut walk = Walk { root: schema, rules, dropped: Vec::new(), is_composed: false };
    walk.visit(&mut prepared, false);
    // A definition may be one of several parts of an object, and then cannot be closed.
    let is_composed = walk.is_composed;
    for key in ["$defs", "definitions"] {
        let definitions = prepared.get_mut(key).and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut);
        definitions.for_each(|definition| walk.visit(definition, is_composed));
    }
    match walk.dropped.first() {
        Some(keyword) if rules.strict => {
            Err(ValidationError::Grammar(format!("{keyword} cannot be enforced; leave it out, or do not set `strict`")))
        }
        _ => {
            dropped.append(&mut walk.dropped);
            Ok(prepared)
        }
    }
}

/// With llguidance's options. Without `strict`, it takes a `oneOf` whose members overlap as an `anyOf`.
pub fn with_options(mut schema: Value, strict: bool) -> Value {
    schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE, "lenient": !strict});
    schema
}

struct Walk<'a> {
    root: &'a Value,
    rules: Rules,
    dropped: Vec<String>,
    is_composed: bool,
}

impl Walk<'_> {
    /// `is_part` if other schemas add properties to the same object.
    fn visit(&mut self, schema: &mut Value, is_part: bool) {
        let Some(fields) = schema.as_object_mut() else { return };
        let count = |key| {
            fields.get(key).map_or(0, |value: &Value| value.as_array().filter(|_| key == "allOf").map_or(1, Vec::len))
        };
        let is_composed = COMBINATORS.into_iter().chain(["properties"]).map(count).sum::<usize>() > 1;
        self.is_composed |= is_composed;
        self.rewrite_property_names(fields);
        self.drop_unenforced(fields);
        let listed = fields
            .get("properties")
            .and_then(Value::as_object)
            .filter(|listed| self.rules.strict || !listed.is_empty());
        let mut required =
            fields.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
        let is_complete = listed.is_some_and(|listed| required.all(|key| listed.contains_key(key)));
        if self.rules.closed && is_complete && !is_part && !is_composed {
            fields.entry("additionalProperties").or_insert(false.into());
        }
        for (key, value) in fields {
            let is_part = COMBINATORS.contains(&&**key) && (is_part || is_composed);
            match (&**key, value) {
                ("properties" | "patternProperties", Value::Object(members)) => {
                    members.values_mut().for_each(|member| self.visit(member, false));
                }
                ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(members)) => {
                    members.iter_mut().for_each(|member| self.visit(member, is_part));
                }
                ("items" | "additionalItems" | "additionalProperties", member) => self.visit(member, false),
                _ => {}
            }
        }
    }

    /// A map whose keys are an enum's, or match a pattern, can say so with keywords that are enforced.
    fn rewrite_property_names(&self, fields: &mut Map<String, Value>) {
        let Some(node) = fields
            .get("propertyNames")
            .filter(|_| !fields.contains_key("properties") && !fields.contains_key("patternProperties"))
        else {
            return;
        };
        let [names] = Schema { root: self.root, node }.options()[..] else { return };
        let mut rules = names
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| !["type", "title", "description"].contains(&&***key));
        let values = fields.get("additionalProperties").cloned().unwrap_or(true.into());
        let (key, members): (_, Value) = match (rules.next().map(|(key, rule)| (&**key, rule)), rules.next()) {
            (None, _) if names.is_object() => return drop(fields.shift_remove("propertyNames")),
            (Some(("enum", Value::Array(keys))), None) => {
                let key = |key: &Value| key.as_str().map_or_else(|| key.to_string(), String::from);
                ("properties", keys.iter().map(|each| (key(each), values.clone())).collect())
            }
            (Some(("pattern", Value::String(pattern))), None) if is_regular(pattern) => {
                ("patternProperties", json!({pattern: values}))
            }
            _ => return,
        };
        fields.shift_remove("propertyNames");
        fields.extend([(key.into(), members), ("additionalProperties".into(), false.into())]);
    }

    fn drop_unenforced(&mut self, fields: &mut Map<String, Value>) {
        fields.retain(|key, _| !ANNOTATIONS.contains(&&**key));
        for key in UNENFORCED {
            let rules_out = |value: &Value| match key {
                "uniqueItems" => *value == true,
                "not" => *value != false,
                _ => *value != true && *value != json!({}),
            };
            self.dropped.extend(fields.shift_remove(key).filter(rules_out).map(|_| format!("`{key}`")));
        }
        if fields.get("pattern").and_then(Value::as_str).is_some_and(|pattern| !is_regular(pattern)) {
            fields.shift_remove("pattern");
            self.dropped.push("a `pattern` with a lookaround, a word boundary or a backreference".into());
        }
        let format = fields.get("format").and_then(Value::as_str).filter(|format| !ENFORCED_FORMATS.contains(format));
        let Some(format) = format.map(String::from) else { return };
        fields.shift_remove("format");
        if let Some(version @ ("1" | "3" | "4" | "5" | "6" | "7" | "8")) = format.strip_prefix("uuid") {
            let pattern =
                format!("^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$");
            fields.entry("pattern").or_insert(pattern.into());
        } else if UNENFORCED_FORMATS.contains(&&*format) {
            self.dropped.push(format!("the format `{format}`"));
        }
    }
}

/// Whether a finite automaton can match it.
fn is_regular(pattern: &str) -> bool {
    let mut rest = pattern;
    while let Some(at) = rest.find(['\\', '(']) {
        let (is_escape, after) = (rest[at..].starts_with('\\'), &rest[at + 1..]);
        let next = after.chars().next().filter(|_| is_escape);
        let looks_around = !is_escape && ["?=", "?!", "?<=", "?<!"].iter().any(|start| after.starts_with(start));
        if looks_around || next.is_some_and(|next| "123456789bBk".contains(next)) {
            return false;
        }
        rest = &after[next.map_or(0, char::len_utf8)..];
    }
    true
}

/// Of the work that llguidance does without looking at its limits. It recurses once for each reference, and its
/// rules for an object grow with the square of its properties, or faster if their number is bounded.
pub fn cost(schema: &Value) -> usize {
    match schema {
        Value::Array(items) => items.iter().map(cost).fold(1, usize::saturating_add),
        Value::Object(fields) => {
            let properties = schema["properties"].as_object().map_or(0, |all| all.len());
            let properties = properties.max(schema["required"].as_array().map_or(0, Vec::len));
            let counted = fields.contains_key("minProperties") || fields.contains_key("maxProperties");
            let own = properties.saturating_pow(2).saturating_mul(if counted { 1 + properties / 10 } else { 1 });
            fields
                .values()
                .map(cost)
                .fold(own.saturating_add(100 * usize::from(fields.contains_key("$ref"))), usize::saturating_add)
        }
        _ => 1,
    }
}
