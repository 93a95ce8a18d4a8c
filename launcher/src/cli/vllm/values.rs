//! The values of vLLM's flags, as ours take them.

use std::net::IpAddr;

use serde_json::{Map, Value, json};

pub enum Outcome {
    /// For the flag that the table names.
    Values(Vec<String>),
    /// For another of ours.
    Other(&'static str, Vec<String>),
    /// Several of our flags, each with its value.
    Several(Vec<(&'static str, String)>),
    Needless(&'static str),
}

/// An error says what to give instead.
type Converted = Result<Outcome, &'static str>;
/// It gets at least one value.
pub type Convert = fn(&[String]) -> Converted;

const DEFAULT: Outcome = Outcome::Needless("that value is the default");

fn one(value: impl ToString) -> Converted {
    Ok(Outcome::Values(vec![value.to_string()]))
}

pub fn same(values: &[String]) -> Converted {
    Ok(Outcome::Values(values.to_vec()))
}

pub fn unless_auto(values: &[String]) -> Converted {
    if values[0] == "auto" { Ok(DEFAULT) } else { same(values) }
}

/// `--hostname` would take any other name for a container's, and listen on every interface.
pub fn host(values: &[String]) -> Converted {
    let is_address = values[0] == "localhost" || values[0].parse::<IpAddr>().is_ok();
    if is_address { same(values) } else { Err("an IP address, or localhost") }
}

pub fn api_keys(values: &[String]) -> Converted {
    if values.len() == 1 {
        return same(values);
    }
    let labelled = values.iter().zip(1..).map(|(key, number)| format!("key{number}={key}"));
    Ok(Outcome::Other("api-keys", labelled.collect()))
}

pub fn json_list(values: &[String]) -> Converted {
    let list = serde_json::from_str::<Vec<String>>(&values[0]).ok().filter(|list| !list.is_empty());
    list.map(Outcome::Values).ok_or("a JSON list of one or more strings")
}

/// A lower-case suffix is decimal and an upper-case one binary: `1.5k` is 1,500, and `1K` is 1,024.
pub fn count(values: &[String]) -> Converted {
    let units = [("k", 1e3), ("m", 1e6), ("K", 1024.0), ("M", 1024.0 * 1024.0)];
    let Some((number, unit)) = units.iter().find_map(|(suffix, unit)| Some((values[0].strip_suffix(suffix)?, unit)))
    else {
        return same(values);
    };
    one((number.parse::<f64>().map_err(|_| "a number, such as 8192 or 8K")? * unit).round())
}

pub fn context_length(values: &[String]) -> Converted {
    if ["auto", "-1"].contains(&values[0].as_str()) { Ok(DEFAULT) } else { count(values) }
}

pub fn max_logprobs(values: &[String]) -> Converted {
    if values[0] == "-1" { Err("a count, such as the size of the vocabulary") } else { same(values) }
}

pub fn dtype(values: &[String]) -> Converted {
    match values[0].as_str() {
        "half" => one("float16"),
        "float" => one("float32"),
        _ => unless_auto(values),
    }
}

pub fn kv_cache_dtype(values: &[String]) -> Converted {
    match values[0].as_str() {
        "fp8" | "fp8_e4m3" => one("fp8_e4m3fn"),
        _ => unless_auto(values),
    }
}

/// Most of vLLM's names are those of a format with that of a kernel.
pub fn quantization(values: &[String]) -> Converted {
    match values[0].as_str() {
        "None" | "none" => Ok(DEFAULT),
        "moe_wna16" | "auto-round" | "inc" | "gguf" => Ok(Outcome::Needless("a quantized checkpoint needs no flag")),
        "awq_marlin" => one("awq"),
        "gptq_marlin" => one("gptq"),
        "modelopt_fp4" => one("modelopt"),
        "fbgemm_fp8" => one("fp8"),
        _ => same(values),
    }
}

fn object(text: &str) -> Result<Map<String, Value>, &'static str> {
    serde_json::from_str(text).map_err(|_| "a JSON object")
}

/// TGI's flag has the same name, and takes a word.
pub fn rope_scaling(values: &[String]) -> Converted {
    if !values[0].trim_start().starts_with('{') {
        return same(values);
    }
    Ok(Outcome::Other("hf-overrides", vec![json!({"rope_scaling": object(&values[0])?}).to_string()]))
}

pub fn rope_theta(values: &[String]) -> Converted {
    let theta = values[0].parse::<f64>().ok().filter(|theta| theta.is_normal() && *theta > 0.0);
    one(json!({"rope_theta": theta.ok_or("a positive number")?}))
}

pub fn lora_modules(values: &[String]) -> Converted {
    let entry = |module: &String| match object(module) {
        Ok(fields) => Some(format!("{}={}", fields.get("name")?.as_str()?, fields.get("path")?.as_str()?)),
        Err(_) => (module.contains('=') && !module.starts_with('{')).then(|| module.clone()),
    };
    let entries = values.iter().map(entry).collect::<Option<_>>();
    entries.map(Outcome::Values).ok_or("each adapter as NAME=PATH, or as a JSON object with a name and a path")
}

/// As JSON, or in the older form `image=2,video=0`. A limit on audio always holds, since audio is refused.
pub fn media_limits(values: &[String]) -> Converted {
    const RULE: &str = "counts for image, video and audio, such as {\"image\": 2}";
    let pair =
        |pair: &str| pair.split_once('=').and_then(|(kind, count)| Some((kind.trim().into(), count.parse().ok()?)));
    let limits = object(&values[0]).ok().or_else(|| values[0].split(',').map(pair).collect()).ok_or(RULE)?;
    let mut flags = Vec::new();
    for (kind, limit) in &limits {
        match (kind.as_str(), limit.get("count").unwrap_or(limit).as_u64().ok_or(RULE)?) {
            ("image", count) => flags.push(("max-images", count.to_string())),
            ("video", count) => flags.push(("max-videos", count.to_string())),
            ("audio", _) => {}
            _ => return Err(RULE),
        }
    }
    Ok(if flags.is_empty() { Outcome::Needless("audio is always refused") } else { Outcome::Several(flags) })
}

pub fn speculation(values: &[String]) -> Converted {
    let config = Value::from(object(&values[0])?);
    match (config["method"].as_str(), config["model"].as_str()) {
        (Some("ngram"), _) | (_, Some("ngram")) => {
            one(config["num_speculative_tokens"].as_u64().ok_or("num_speculative_tokens in it")?)
        }
        // Without a method, vLLM tells an EAGLE or Medusa head from a draft model by its name.
        (Some("draft_model") | None, Some(model))
            if !["eagle", "medusa"].iter().any(|head| model.to_lowercase().contains(head)) =>
        {
            Ok(Outcome::Other("draft-model", vec![model.into()]))
        }
        (Some(method), _) if method.ends_with("mtp") => {
            Ok(Outcome::Needless("a checkpoint's multi-token prediction head is used with no flag"))
        }
        _ => Ok(Outcome::Needless("only the methods ngram, draft_model and mtp are run, and drafts change no answer")),
    }
}
