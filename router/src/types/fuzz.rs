//! Feeds a parser's test with mutated samples. In the test suite that is a few hundred inputs from a fixed seed.
//!
//! `FUZZ_SECONDS=60 FUZZ_SEED=1 cargo test --release fuzz_ -- --nocapture` runs each such test for that long.

use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::{Duration, Instant};

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng, rngs::StdRng};

const SUITE_INPUTS: usize = 300;
const MAX_CHARACTERS: usize = 4000;
/// An input that takes longer counts as a hang.
const PATIENCE: Duration = Duration::from_secs(120);
const NOISE: &str = "{}[]()<>/|\"'\\,:;=.-+eEu0 \n\t\0é中🦀\u{A0}\u{2028}\u{FEFF}\u{FFFD}";

pub const JSON_SAMPLES: [&str; 4] = [
    r#"{"prompt": [[1, 2.0], [3e2]], "max_tokens": 16.0, "stop": ["]", "\"{", "\\"], "user": null}"#,
    r#"{"instances": [{"parameters": {"top_k": -5.0E+1, "seed": 18446744073709551615}}], "a": {"b": [[], {}]}}"#,
    r#"["\ud83d\ude00", "\ud83d", "\udc00\u00e9", "\\ud83d", true, 0.5, [[[[{"": false}]]]]]"#,
    "\u{FEFF} {\"model\": \"é\"}",
];

/// `check` gets each input, and panics if the parser fails on it.
pub fn run(samples: &[impl AsRef<str>], check: impl Fn(&str, &mut StdRng) + Send + 'static) {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let end = setting("FUZZ_SECONDS").map(|seconds| Instant::now() + Duration::from_secs(seconds));
    let mut random = StdRng::seed_from_u64(setting("FUZZ_SEED").unwrap_or(0));
    let samples: Vec<Vec<char>> = samples.iter().map(|sample| sample.as_ref().chars().collect()).collect();
    let (begun, inputs) = sync_channel(64);
    let worker = std::thread::spawn(move || {
        let mut text = Vec::new();
        for _ in (0..).take_while(|&count| end.map_or(count < SUITE_INPUTS, |end| Instant::now() < end)) {
            // Otherwise the changes add up. Long inputs are slow, and so seldom kept.
            if random.random_bool(if text.len() > MAX_CHARACTERS / 8 { 0.9 } else { 0.3 }) {
                text.clone_from(samples.choose(&mut random).unwrap());
            }
            mutate(&mut text, &samples, &mut random);
            let input = String::from_iter(&text);
            begun.send(input.clone()).unwrap();
            check(&input, &mut random);
        }
    });
    let (mut last, mut count) = (String::new(), 0);
    loop {
        match inputs.recv_timeout(PATIENCE) {
            Ok(input) => (last, count) = (input, count + 1),
            Err(RecvTimeoutError::Timeout) => panic!("hangs on {last:?}"),
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    assert!(worker.join().is_ok(), "fails on {last:?}");
    println!("{count} inputs");
}

/// As tokens might cut it.
pub fn pieces<'a>(text: &'a str, random: &mut StdRng) -> Vec<&'a str> {
    let chance = *[0.05, 0.4, 1.0].choose(random).unwrap();
    text.split_inclusive(|_| random.random_bool(chance)).collect()
}

fn mutate(text: &mut Vec<char>, samples: &[Vec<char>], random: &mut StdRng) {
    let range = |length: usize, random: &mut StdRng| {
        let (start, most) = (random.random_range(0..=length), *[0, 1, 8, 200].choose(random).unwrap());
        start..length.min(start + random.random_range(0..=most))
    };
    let replaced = range(text.len(), random);
    let replacement = match random.random_range(0..4) {
        0 => Vec::new(),
        1 => vec![*Vec::from_iter(NOISE.chars()).choose(random).unwrap()],
        2 => text[replaced.clone()].repeat(*[2, 2, 3, 150].choose(random).unwrap()),
        _ => {
            let other = samples.choose(random).unwrap();
            other[range(other.len(), random)].to_vec()
        }
    };
    text.splice(replaced, replacement);
    text.truncate(MAX_CHARACTERS);
}
