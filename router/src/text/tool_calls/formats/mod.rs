//! The tool-call formats. A new one is a file like these, and its name in the list below.
//!
//! A file's `EXAMPLES` are its test: for each variant, `tide(port="29200", days=3)` and then, if a turn can have
//! two calls, `now()`.

use super::syntax::{Syntax, ToolFormat};

mod apertus;
mod cohere;
mod deepseek;
mod dsml;
mod functionary;
mod gemma4;
mod glm;
mod harmony;
mod hermes;
mod hunyuan;
mod inkling;
mod json;
mod kimi;
mod kimi_k3;
mod llama3;
mod minicpm;
mod minimax;
mod minimax_m3;
mod mistral;
mod muse;
mod pythonic;
mod qwen_xml;
mod seed;
mod solar;

macro_rules! formats {
    ($($name:ident),*) => {
        /// Where two could read a text, the earlier does.
        pub const FORMATS: &[ToolFormat] = &[$($name::FORMAT),*];
        #[cfg(test)]
        pub const EXAMPLES: &[&[&str]] = &[$($name::EXAMPLES),*];
    };
}

formats!(
    hermes,
    qwen_xml,
    mistral,
    llama3,
    json,
    glm,
    harmony,
    gemma4,
    deepseek,
    dsml,
    kimi,
    kimi_k3,
    minimax,
    minimax_m3,
    pythonic,
    seed,
    cohere,
    muse,
    hunyuan,
    solar,
    inkling,
    apertus,
    minicpm,
    functionary
);

/// What a model is asked to write if its template has no tools.
pub const HERMES: Syntax = hermes::FORMAT.variants[0];
/// What a model with no known syntax has to write if a call is required.
pub const JSON_LIST: Syntax = json::FORMAT.variants[0];
/// The same if one function is named: only its arguments.
pub const ARGUMENTS_ONLY: Syntax = Syntax { heads: &[""], separator: None, only_first: true, ..Syntax::JSON };

/// One family's marker with the other's JSON, which models write though no template does.
const MIXED: [Syntax; 2] = [
    Syntax { open: "<tool_call>~[~", separator: Some(", "), end: "]", ..Syntax::OBJECTS },
    Syntax { open: "[TOOL_CALLS]~", ..Syntax::OBJECTS },
];

/// Fine-tuning teaches these to models of any family, so they are read whatever the template shows.
pub fn common() -> impl Iterator<Item = Syntax> {
    let formats = [hermes::FORMAT, qwen_xml::FORMAT, mistral::FORMAT, llama3::FORMAT];
    formats.into_iter().flat_map(|format| format.variants).copied().chain([JSON_LIST]).chain(MIXED)
}

/// `[name(key=value), …]`
pub const PYTHON_LIST: Syntax = pythonic::FORMAT.variants[3];
