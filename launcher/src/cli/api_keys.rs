//! `--api-key` and `--api-keys`. No message here may quote a key.

use shardline_router::config::ApiKey;
use shardline_router::types::Problem;

/// What the metrics call the key of `--api-key`.
const DEFAULT_LABEL: &str = "default";

pub fn parse(single: Option<&str>, labelled: &[String]) -> Result<Vec<ApiKey>, Problem> {
    let is_sendable = |key: &str| !key.is_empty() && key.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    let is_label = |label: &str| {
        (1..=64).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    if !single.is_none_or(is_sendable) {
        return Err(Problem::new("--api-key is empty or cannot be sent in a header", "Use printable ASCII"));
    }
    let key = |label: &str, secret: &str| ApiKey { label: label.into(), secret: secret.into() };
    let mut keys = Vec::from_iter(single.map(|secret| key(DEFAULT_LABEL, secret)));
    for (entry, number) in labelled.iter().flat_map(|list| list.split(',')).zip(1..) {
        let refuse = |fault, remedy| Problem::new(format!("Entry {number} of --api-keys {fault}"), remedy);
        // A key without a label may end with the `=` of base64, and must not become a label.
        let parts = entry.trim().split_once('=').filter(|(_, secret)| !secret.trim_matches('=').is_empty());
        let Some((label, secret)) = parts.filter(|(label, secret)| is_label(label) && is_sendable(secret)) else {
            return Err(refuse("is not LABEL=KEY", "Use letters, digits, - and _ for a label, and ASCII for a key"));
        };
        if keys.iter().any(|key| &*key.label == label || key.secret == secret) {
            return Err(refuse("repeats an earlier label or key", "Give each once"));
        }
        keys.push(key(label, secret));
    }
    Ok(keys)
}
