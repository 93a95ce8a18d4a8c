//! Command lines of vLLM's and of TGI's, as people paste them. `--embedded` keeps the environment out.

use shardline_router::types::Problem;

use super::{Action, Flags, command};

fn parse_words<'a>(words: impl IntoIterator<Item = &'a str>) -> Result<(Box<Flags>, Vec<String>), Problem> {
    let words = std::iter::once("shardline").chain(words).chain(["--embedded"]);
    let invocation = command::parse(words.map(Into::into).collect())?;
    let (Action::Serve(flags) | Action::Download(flags)) = invocation.action else { panic!("another subcommand") };
    Ok((flags, invocation.notes))
}

fn flags(line: &str) -> Box<Flags> {
    parse_words(line.split_whitespace()).unwrap().0
}

fn refusal(line: &str) -> String {
    parse_words(line.split_whitespace()).err().unwrap_or_else(|| panic!("{line} is taken")).to_string()
}

#[test]
fn vllms_flags_mean_what_ours_do() {
    for (theirs, ours) in [
        (
            "--max-model-len 32K --max-num-batched-tokens=1.5k",
            "--max-total-tokens 32768 --max-batch-prefill-tokens 1500",
        ),
        ("--max-model-len -1 --dtype auto --kv-cache-dtype auto --device auto -pp 1 -O3 --no-enforce-eager", ""),
        (
            "--max_num_seqs 256 --trust_remote_code",
            "--max-batch-size 256 --max-concurrent-requests 512 --trust-remote-code",
        ),
        ("--max-num-seqs 256 --max-concurrent-requests 9", "--max-batch-size 256 --max-concurrent-requests 9"),
        ("-tp 2 --gpu-memory-util 0.9 --host ::1", "--num-shard 2 --cuda-memory-fraction 0.9 --hostname ::1"),
        (
            "--dtype half -q awq_marlin --kv-cache-dtype fp8",
            "--dtype float16 --quantize awq --kv-cache-dtype fp8_e4m3fn",
        ),
        ("--enforce-eager --no-enable-prefix-caching", "--cuda-graphs 0 --prefix-caching false"),
        (r#"--enable-lora --lora-modules a=x {"name":"b","path":"y"}"#, "--lora-adapters a=x,b=y"),
        (r#"--limit-mm-per-prompt {"image":{"count":3},"video":0}"#, "--max-images 3 --max-videos 0"),
        ("--limit-mm-per-prompt image=3,audio=0", "--max-images 3"),
        ("--limit-mm-per-prompt.image 3 --limit_mm_per_prompt.video=0", "--max-images 3 --max-videos 0"),
        ("--speculative-config.method ngram -sc.num_speculative_tokens 4", "--speculate 4"),
        ("-sc.model small -sc.num_speculative_tokens 5", "--draft-model small"),
        ("-sc.model org/EAGLE-8B", ""),
        ("-sc.method draft_model -sc.model small", "--draft-model small"),
        (r#"--speculative-config {"method":"mtp","num_speculative_tokens":2}"#, ""),
        (
            r#"--rope-scaling {"rope_type":"yarn"} --hf-overrides.text_config.sliding_window 9"#,
            r#"--hf-overrides {"rope_scaling":{"rope_type":"yarn"},"text_config":{"sliding_window":9}}"#,
        ),
        ("--num-scheduler-steps 8 --attention-config.backend X --ignore-patterns a b --no-use-tqdm-on-load", ""),
        ("--download-dir /d --api-key a b", "--huggingface-hub-cache /d --api-keys key1=a,key2=b"),
        ("--served-model-name a b", "--served-model-name a --served-model-name b"),
    ] {
        let meaning = |flags: Box<Flags>| {
            let (settings, shard) = (flags.settings(), (flags.shard_arguments(), flags.shards()));
            let keys: Vec<_> = settings.api_keys.iter().map(|key| (&key.label, &key.secret)).collect();
            let router = (
                &settings.budgets,
                (settings.images.max_count, settings.images.max_videos),
                settings.speculate,
                settings.prefix_caching,
            );
            format!("{shard:?} {router:?} {keys:?} {:?}", (&flags.hostname, &flags.adapters, settings.model_names()))
        };
        assert_eq!(meaning(flags(&format!("serve m {theirs}"))), meaning(flags(&format!("--model-id m {ours}"))));
    }
}

#[test]
fn every_flag_of_vllms_is_noted_or_refused_by_name() {
    let ours = command::with_flags(clap::Command::new("shardline"));
    for name in super::vllm::names().filter(|name| ours.get_arguments().all(|arg| arg.get_long() != Some(name))) {
        let flag = format!("--{name}");
        for words in [vec!["serve", "m", &flag], vec!["serve", "m", &flag, "1"]] {
            let said = parse_words(words).map_or_else(|problem| problem.to_string(), |(_, notes)| notes.concat());
            assert!(said.contains(&flag) || said.contains("unexpected argument '1'"), "{flag}: {said}");
        }
    }
}

#[test]
fn the_port_is_vllms_only_where_the_model_is_given_in_its_way() {
    let lines = ["serve m", "serve --api-key k m", "--model m", "serve --model-id m", "start --api-key k m"];
    assert_eq!(lines.map(|line| flags(line).port), [8000, 8000, 8000, 8080, 3000]);
}

#[test]
fn a_refusal_names_the_flag_as_it_was_written_and_no_secret() {
    for (line, expected) in [
        ("--max-model-len many", "'--max-model-len <N>'"),
        ("-tp 0", "'-tp <N>'"),
        ("--max-modle-len 9", "'--max-modle-len' found. The nearest flag is --max-model-len."),
        ("--max-things 9", "'--max-things' found. Remove it"),
        ("--max-num-seqs", "--max-num-seqs has no value"),
        ("--enforce-eager=false", "--enforce-eager takes no value"),
        ("--host example", "--host has an invalid value. Give an IP address"),
        ("-pp 2", "-pp is refused: a model is split by tensor parallelism alone"),
        ("--max-logprobs -1", "--max-logprobs has an invalid value. Give a count"),
        ("--hf-token hunter2", "Set HF_TOKEN"),
        ("--hf-overrides [1]", "'--hf-overrides <JSON>': must be a JSON object"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "--hf-overrides.a.b clashes"),
        (r#"--override-generation-config {"top_p":2}"#, "top_p cannot be 2"),
        ("--limit-mm-per-prompt smell=1", "--limit-mm-per-prompt has an invalid value"),
        ("--lora-modules a=x a=y", "--lora-modules names a twice"),
        ("--lora-modules a=x --served-model-name a", "--served-model-name and --lora-modules"),
        ("--api-keys hunter2==", "Entry 1 of --api-keys is not LABEL=KEY"),
        ("--api-key hunter2 --api-keys a=b,c=hunter2", "Entry 2 of --api-keys repeats"),
    ] {
        let said = refusal(&format!("serve m {line}"));
        assert!(said.contains(expected) && !said.contains("hunter2"), "{line}: {said}");
    }
}

#[test]
fn tgis_spellings_are_taken() {
    let shard = |words: &[&str]| parse_words(words.iter().copied()).unwrap().0.shard_arguments().join("|");
    assert_eq!(shard(&["--model-id x  --revision y"]), "--model-id=x|--revision=y");
    assert_eq!(shard(&["--model-id=x --revision y"]), "--model-id=x|--revision=y");
    assert_eq!(shard(&["--model-id=a b", "--revision", "c d"]), "--model-id=a b|--revision=c d");
    assert_eq!(shard(&["start", "x", "--rope-scaling dynamic"]), "--model-id=x|--rope-scaling=dynamic|--rope-factor=1");
    let (_, notes) = parse_words(["download-weights", "x", "--extension", ".bin", "--no-auto-convert"]).unwrap();
    assert_eq!(notes.len(), 2);
}
