//! What a tool's schema says of a parameter, for syntaxes in which `29200` may be a number or a string.

use serde_json::Value;

use super::literal::parse_literal;

/// References may form a cycle, and unions may branch at each step of it.
const MAX_VISITS: usize = 256;

/// A part of the schema `root`.
#[derive(Clone, Copy)]
pub struct Schema<'a> {
    pub root: &'a Value,
    pub node: &'a Value,
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, node: root }
    }

    /// The schemas of which a value fits one, behind references and unions.
    pub fn options(self) -> Vec<&'a Value> {
        let (mut options, mut open) = (Vec::new(), vec![self.node]);
        for _ in 0..MAX_VISITS {
            let Some(node) = open.pop() else { return options };
            let target = node["$ref"].as_str().and_then(|path| self.root.pointer(path.strip_prefix('#')?));
            let union = ["anyOf", "oneOf", "allOf"].iter().find_map(|key| node[key].as_array());
            match (target, union) {
                _ if node.get("type").is_some() => options.push(node),
                (Some(target), _) => open.push(target),
                (None, Some(members)) => open.extend(members.iter().rev()),
                (None, None) => options.push(node),
            }
        }
        vec![&Value::Null]
    }

    /// This schema, and then all that it refers to or combines, even beside a `type`.
    fn parts(self) -> impl Iterator<Item = &'a Value> {
        let mut open = vec![self.node];
        let next = move || {
            let node = open.pop()?;
            let unions = ["allOf", "oneOf", "anyOf"].into_iter().filter_map(|key| node[key].as_array());
            open.extend(unions.flat_map(|members| members.iter().take(MAX_VISITS).rev()));
            open.extend(node["$ref"].as_str().and_then(|path| self.root.pointer(path.strip_prefix('#')?)));
            Some(node)
        };
        std::iter::from_fn(next).take(MAX_VISITS)
    }

    pub fn property(self, key: &str) -> Self {
        let options = self.options();
        let named = options.iter().copied().chain(self.parts()).find_map(|part| part["properties"].get(key));
        let other = || options.iter().find_map(|option| option.get("additionalProperties"));
        Self { node: named.or_else(other).unwrap_or(&Value::Null), ..self }
    }

    pub fn items(self) -> Self {
        let items = self.options().into_iter().chain(self.parts()).find_map(|part| part.get("items"));
        Self { node: items.unwrap_or(&Value::Null), ..self }
    }

    /// JSON's names of the types that fit. Empty if the schema does not say.
    pub fn types(self) -> Vec<&'a str> {
        let of = |option: &'a Value| match (&option["type"], &option["enum"]) {
            (Value::String(name), _) => vec![name.as_str()],
            (Value::Array(names), _) => names.iter().filter_map(Value::as_str).collect(),
            (_, Value::Array(values)) => values.iter().map(type_name).collect(),
            _ => option.get("const").map(type_name).into_iter().collect(),
        };
        self.options().into_iter().flat_map(of).collect()
    }

    /// Whether a value is a string or null, and is written without quotes even under a grammar. A grammar can
    /// enforce a pattern or a format only on a JSON string.
    pub fn is_bare_text(self) -> bool {
        let types = self.types();
        let is_shaped = |option: &&Value| option.get("pattern").or(option.get("format")).is_some();
        types.contains(&"string")
            && types.iter().all(|name| ["string", "null"].contains(name))
            && !self.options().iter().chain([&self.node]).any(is_shaped)
    }

    /// The JSON for a value that was written as `text`. What fits no other type is a string.
    pub fn to_json(self, text: &str) -> String {
        let types = self.types();
        let fits = |value: &Value| match type_name(value) {
            "string" => types.contains(&"string") && !self.is_bare_text() && text.trim_start().starts_with('"'),
            "integer" if types.contains(&"number") => true,
            name => types.contains(&name) || !types.contains(&"string"),
        };
        let exact = serde_json::from_str::<Value>(text).is_ok();
        match parse_literal(text).filter(fits) {
            // As written, since a long number would lose digits.
            Some(_) if exact => text.trim().into(),
            Some(value) if !types.is_empty() || !value.is_array() => value.to_string(),
            _ => Value::from(text).to_string(),
        }
    }
}

fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
