//! The folders of the router and the launcher are their architecture: imports point one way, and form no cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// A module may import only from those to its left.
const ROUTER: &str = "types config telemetry text grammar scheduler shards assets engine pipeline chat http";
const LAUNCHER: &str = "system cli shards commands";

/// A module's path from the root of its crate.
type Module = Vec<String>;
type Sources = BTreeMap<Module, TokenStream>;

fn module_of(file: &str) -> Module {
    let parts = file.trim_end_matches(".rs").split('/');
    parts.filter(|part| !["mod", "lib", "main"].contains(part)).map(Into::into).collect()
}

/// The text of each file under `root`, by its path from there.
fn read(root: &str) -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(root);
    let (mut files, mut folders) = (Vec::new(), vec![root.clone()]);
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                files
                    .push((path.strip_prefix(&root).unwrap().display().to_string(), fs::read_to_string(path).unwrap()));
            }
        }
    }
    files
}

/// Every `a::b` in the `tokens` of `module`, imported or written in place, as a path from the crate's root.
/// Inside the braces of a `use`, `prefix` is what came before them.
fn paths(tokens: TokenStream, module: &Module, prefix: Option<&Module>, found: &mut Vec<Module>) {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let is_separator = |at: usize| {
        tokens
            .get(at..at + 2)
            .is_some_and(|pair| pair.iter().all(|token| matches!(token, TokenTree::Punct(p) if p.as_char() == ':')))
    };
    let mut path = module.clone();
    for (at, token) in tokens.iter().enumerate() {
        let continues = at >= 2 && is_separator(at - 2);
        match token {
            TokenTree::Ident(name) if continues || prefix.is_some() || is_separator(at + 1) => {
                if !continues {
                    path = prefix.unwrap_or(module).clone();
                }
                match name.to_string().as_str() {
                    "crate" => path.clear(),
                    "super" => drop(path.pop()),
                    "self" => {}
                    name => path.push(name.into()),
                }
                let is_glob = matches!(tokens.get(at + 3), Some(TokenTree::Punct(p)) if p.as_char() == '*');
                if !is_separator(at + 1) || is_glob {
                    found.push(path.clone());
                }
            }
            TokenTree::Group(group) if continues && group.delimiter() == Delimiter::Brace => {
                paths(group.stream(), module, Some(&path), found);
            }
            TokenTree::Group(group) => {
                let mut inner = module.clone();
                if let [.., TokenTree::Ident(keyword), TokenTree::Ident(name)] = &tokens[..at]
                    && keyword == "mod"
                {
                    inner.push(name.to_string());
                }
                paths(group.stream(), &inner, None, found);
            }
            _ => {}
        }
    }
}

/// Each file's module, with the module of each other file that it names something in.
fn imports(sources: &Sources) -> BTreeSet<(Module, Module)> {
    let mut imports = BTreeSet::new();
    for (module, tokens) in sources {
        let mut found = Vec::new();
        paths(tokens.clone(), module, None, &mut found);
        for mut path in found {
            while !path.is_empty() && !sources.contains_key(&path) {
                path.pop();
            }
            imports.extend((path != *module).then(|| (module.clone(), path)));
        }
    }
    imports
}

/// The imports that lie on a cycle. Seen from outside, a folder counts as one module.
fn cyclic(imports: &BTreeSet<(Module, Module)>) -> BTreeSet<(String, String)> {
    let between_siblings = |(from, to): &(Module, Module)| {
        let depth = 1 + from.iter().zip(to).take_while(|(a, b)| a == b).count();
        [from, to].map(|module| module[..depth.min(module.len())].join("::")).into()
    };
    let mut edges: BTreeSet<(String, String)> = imports.iter().map(between_siblings).collect();
    loop {
        let before = edges.clone();
        edges.retain(|(from, to)| before.iter().any(|edge| edge.1 == *from) && before.iter().any(|edge| edge.0 == *to));
        if edges == before {
            return edges;
        }
    }
}

fn violations(files: &[(impl AsRef<str>, impl AsRef<str>)], order: &str) -> Vec<String> {
    let rank = |module: &Module| order.split(' ').position(|name| module.first().is_some_and(|first| first == name));
    let (mut violations, mut sources) = (Vec::new(), Sources::new());
    for (file, text) in files.iter().map(|(file, text)| (file.as_ref(), text.as_ref())) {
        let module = module_of(file);
        if !module.is_empty() && (!file.contains('/') || rank(&module).is_none()) {
            violations.push(format!("{file} is in none of the folders: {order}"));
        }
        sources.insert(module, text.parse().unwrap());
    }
    let imports = imports(&sources);
    // The crate's root comes after all of its modules.
    let place = |module| rank(module).unwrap_or(usize::MAX);
    for (from, to) in imports.iter().filter(|(from, to)| place(from) < place(to)) {
        violations.push(format!("{} imports crate::{}, which is to its right", from.join("::"), to.join("::")));
    }
    violations.extend(cyclic(&imports).iter().map(|(from, to)| format!("cycle: {from} imports {to}")));
    violations
}

#[test]
fn imports_point_leftwards_and_form_no_cycle() {
    for (root, order) in [("../router/src", ROUTER), ("src", LAUNCHER)] {
        let violations = violations(&read(root), order);
        assert!(violations.is_empty(), "in {root}:\n{}", violations.join("\n"));
    }
}

#[test]
fn only_the_http_module_knows_the_web_framework() {
    for (file, text) in read("../router/src") {
        assert!(file.starts_with("http/") || !text.contains("axum::"), "{file} uses axum");
    }
}

#[test]
fn a_wrong_import_is_found_however_it_is_written() {
    let with = |text| violations(&[("low/mod.rs", ""), ("low/a.rs", text), ("high/mod.rs", "")], "low high");
    for text in [
        "use crate::high::Thing;",
        "use crate::{high::{self}};",
        "use crate::high::*;",
        "fn f() { println!(\"{}\", super::super::high::VALUE) }",
        "mod tests { use super::super::super::high; }",
    ] {
        assert_eq!(with(text), ["low::a imports crate::high, which is to its right"], "{text}");
    }
    assert!(with("// crate::high\nmod tests { use super::*; use other::high; }").is_empty());
}

#[test]
fn cycles_inside_a_folder_and_loose_files_are_found() {
    let files = [("low/mod.rs", "pub use a::A;"), ("low/a.rs", "use super::b::B;"), ("low/b.rs", "use super::A;")];
    let cycle = ["cycle: low imports low::a", "cycle: low::a imports low::b", "cycle: low::b imports low"];
    assert_eq!(violations(&files, "low"), cycle);
    assert_eq!(violations(&[("low.rs", "")], "low"), ["low.rs is in none of the folders: low"]);
}
