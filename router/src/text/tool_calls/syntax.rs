//! The description of a tool-call syntax, from which both the parser and the grammar work.

/// One family's ways of writing calls.
pub struct ToolFormat {
    pub name: &'static str,
    /// The chat template shows which of them a model uses.
    pub variants: &'static [Syntax],
}

/// A turn's calls are `open head arguments close (separator head arguments close)* end`. Each text is a pattern, as
/// `pattern.rs` describes them, and holds no token that ends a turn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Syntax {
    pub open: &'static str,
    /// The spellings of what names the function.
    pub heads: &'static [&'static str],
    pub arguments: Arguments,
    pub close: &'static str,
    /// `None` if a turn has only one call.
    pub separator: Option<&'static str>,
    pub end: &'static str,
    /// Whether the markup could be ordinary text, and so is a call only before any text.
    pub only_first: bool,
    /// A token that ends a turn of calls, which checkpoints do not always list among their EOS tokens.
    pub stop: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arguments {
    Json,
    /// JSON, as a member of an object that the head has opened.
    JsonMember,
    /// `key=value, …)`, after a head that ends with the opening bracket.
    Python,
    /// `key:<|"|>text<|"|>,…}`, after a head that ends with the opening brace.
    Gemma,
    Tags(Tags),
}

/// Each parameter between tags, with a string's text as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tags {
    pub open: &'static str,
    /// Plain text, but for `$key`.
    pub close: &'static str,
    /// On both sides of a value, and no part of it.
    pub padding: &'static str,
    /// What `$type` is for a string.
    pub string_type: &'static str,
    /// What `$type` is for any other value, if it is not the JSON type's name.
    pub other_type: Option<&'static str>,
    /// Whether a value may be wrapped in XML's CDATA markers, which are then no part of it.
    pub cdata: bool,
}

impl Tags {
    pub const fn new(open: &'static str, close: &'static str) -> Self {
        Self { open, close, padding: "", string_type: "", other_type: None, cdata: false }
    }
}

pub const GEMMA_QUOTE: &str = "<|\"|>";

impl Syntax {
    /// What formats fill in.
    pub const JSON: Self = Self {
        open: "",
        heads: &[],
        arguments: Arguments::Json,
        close: "",
        separator: Some(""),
        end: "",
        only_first: false,
        stop: "",
    };

    /// Calls as JSON objects with a name and arguments.
    pub const OBJECTS: Self =
        Self { heads: &[r#"{~"name"~: "$name"~, "arguments"~: "#], arguments: Arguments::JsonMember, ..Self::JSON };

    /// All of its markup. A special token in it has to reach the parser as text.
    pub fn markup(&self) -> impl Iterator<Item = &'static str> {
        let inner = match self.arguments {
            Arguments::Tags(tags) => [tags.open, tags.close],
            Arguments::Gemma => [GEMMA_QUOTE, ""],
            _ => ["", ""],
        };
        [self.open, self.close, self.separator.unwrap_or_default(), self.end]
            .into_iter()
            .chain(inner)
            .chain(self.heads.iter().copied())
    }
}
