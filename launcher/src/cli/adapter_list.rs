//! `--lora-adapters`: a comma list of `id`, `id=path`, `id@revision` and `id=path@revision`.

use std::collections::HashSet;
use std::path::Path;

use shardline_router::types::Problem;
use shardline_router::types::proto::AdapterSource;

pub fn parse(lists: &[String]) -> Result<Vec<(String, AdapterSource)>, Problem> {
    let entries = lists.iter().flat_map(|list| list.split(',')).map(str::trim).filter(|entry| !entry.is_empty());
    let mut names = HashSet::new();
    let adapter = |entry: &str| match split(entry, |path| Path::new(path).is_dir()) {
        ("", ..) | (_, "", _) | (.., Some("")) => {
            Err(Problem::new(format!("--lora-adapters has {entry:?}"), "Write it as id=path@revision"))
        }
        (name, ..) if !names.insert(name.to_owned()) => {
            Err(Problem::new(format!("--lora-adapters names {name} twice"), "Give each an id"))
        }
        (name, path, revision) => {
            Ok((name.into(), AdapterSource { path: path.into(), revision: revision.map(Into::into) }))
        }
    };
    entries.map(adapter).collect()
}

/// Into id, path and revision. The name of a folder that exists may hold `=` and `@`, as those of sweeps do.
fn split(entry: &str, is_folder: impl Fn(&str) -> bool) -> (&str, &str, Option<&str>) {
    let (name, rest) =
        entry.split_once('=').filter(|_| !is_folder(entry)).map_or((None, entry), |(name, rest)| (Some(name), rest));
    let (path, revision) =
        rest.rsplit_once('@').filter(|_| !is_folder(rest)).map_or((rest, None), |(path, at)| (path, Some(at)));
    (name.unwrap_or(path), path, revision)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_understood() {
        let split = |entry| split(entry, |path| path == "/out/lr=3@2");
        assert_eq!(split("org/a"), ("org/a", "org/a", None));
        assert_eq!(split("org/a@v2"), ("org/a", "org/a", Some("v2")));
        assert_eq!(split("a=/out/x"), ("a", "/out/x", None));
        assert_eq!(split("a=org/b@v2"), ("a", "org/b", Some("v2")));
        assert_eq!(split("/out/lr=3@2"), ("/out/lr=3@2", "/out/lr=3@2", None));
        assert_eq!(split("a=/out/lr=3@2"), ("a", "/out/lr=3@2", None));
    }

    #[test]
    fn any_list_is_refused_or_gives_whole_entries_with_distinct_names() {
        use rand::{RngExt, SeedableRng, rngs::StdRng};

        let (mut random, pieces, mut accepted) = (StdRng::seed_from_u64(0), ["a", "é", "b", "=", "@", ",", " "], 0);
        for _ in 0..3000 {
            let list: String = (0..8).map(|_| pieces[random.random_range(0..pieces.len())]).collect();
            let Ok(adapters) = parse(std::slice::from_ref(&list)) else { continue };
            let entries: Vec<_> = list.split(',').map(str::trim).filter(|entry| !entry.is_empty()).collect();
            assert_eq!(adapters.iter().map(|(name, _)| name).collect::<HashSet<_>>().len(), entries.len());
            for (entry, (name, AdapterSource { path, revision })) in entries.into_iter().zip(adapters) {
                let source = revision.map_or(path.clone(), |revision| format!("{path}@{revision}"));
                assert!(entry == source || entry == format!("{name}={source}"), "{list}");
            }
            accepted += 1;
        }
        assert!(accepted > 500);
    }

    #[test]
    fn an_empty_part_or_a_name_given_twice_is_refused() {
        assert_eq!(parse(&[" a , b=c,".into(), "d".into()]).unwrap().len(), 3);
        for list in ["a=", "=b", "a@", "a=b,a=c"] {
            assert!(parse(&[list.into()]).is_err(), "{list}");
        }
    }
}
