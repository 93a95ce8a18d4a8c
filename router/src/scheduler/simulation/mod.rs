//! The scheduler against a mock shard, under seeded loads and in chosen cases.

mod fairness;
mod shard;
mod states;

use std::collections::{HashMap, VecDeque};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use self::shard::{EOS, PAGE, Shard, VOCABULARY, keys, next_token};
use super::{Event, Scheduler, SchedulerConfig};
use crate::config::{StateBudget, TokenGap};
use crate::types::proto::{CacheGroup, CacheLayout, Output, RopeSwitch, Row, Span, Step, StepResult, Token};
use crate::types::{Caller, Job, JobImage, RequestId};

/// What a request gets when it is served alone and without a cache.
fn alone(job: &Job, switch: Option<RopeSwitch>) -> Vec<u32> {
    let mut tokens = job.prompt.clone();
    let last = (job.prompt.len() + job.max_new_tokens - 1) as u32;
    loop {
        let rope_length = match switch {
            Some(switch) if tokens.len() <= switch.length as usize => 0,
            Some(switch) if switch.is_dynamic => last,
            Some(switch) => switch.length + 1,
            None => 0,
        };
        tokens.push(next_token(*keys(&tokens, rope_length).last().unwrap()));
        if tokens.len() > last as usize || tokens.last() == Some(&EOS) {
            return tokens.split_off(job.prompt.len());
        }
    }
}

/// As on a CPU: the weights take as long to read as eight tokens take to compute.
fn step_seconds(tokens: usize) -> f64 {
    0.005 + 0.000625 * tokens as f64
}

struct Simulation {
    scheduler: Scheduler,
    shard: Shard,
    in_flight: VecDeque<Step>,
    generated: HashMap<RequestId, Vec<u32>>,
    prompt_logprobs: HashMap<RequestId, Vec<Token>>,
    ended: Vec<RequestId>,
    failed: Vec<RequestId>,
    /// The shard dies of a step that has this token.
    poison: Option<u32>,
    preemptions: usize,
    cached_tokens: usize,
    /// The shard's time so far.
    seconds: f64,
}

impl Simulation {
    fn new(config: SchedulerConfig) -> Self {
        Self {
            scheduler: Scheduler::new(config.clone()),
            shard: Shard::new(config),
            in_flight: VecDeque::new(),
            generated: HashMap::new(),
            prompt_logprobs: HashMap::new(),
            ended: Vec::new(),
            failed: Vec::new(),
            poison: None,
            preemptions: 0,
            cached_tokens: 0,
            seconds: 0.0,
        }
    }

    /// Runs one step with up to `depth` in flight. False once there is nothing to do.
    fn tick(&mut self, depth: usize) -> bool {
        while self.in_flight.len() < depth {
            let Some(step) = self.scheduler.schedule() else { break };
            self.in_flight.push_back(step);
        }
        let Some(step) = self.in_flight.pop_front() else { return false };
        if step.rows.iter().flat_map(|row| &row.tokens).any(|&token| Some(token) == self.poison) {
            self.crash();
        } else if step.rows.is_empty() {
            self.shard.run(step);
        } else {
            let seconds = step_seconds(step.rows.iter().map(|row| row.tokens.len().max(1)).sum());
            self.seconds += seconds;
            let outputs = self.shard.run(step);
            self.scheduler.complete(StepResult { outputs, forward_seconds: seconds, ..StepResult::default() });
        }
        for (id, event) in self.scheduler.events() {
            match event {
                Event::Admitted { cached_tokens } => self.cached_tokens += cached_tokens,
                Event::Preempted => self.preemptions += 1,
                Event::Token(token, finish) => {
                    self.generated.entry(id).or_default().push(token.id);
                    self.ended.extend(finish.map(|_| id));
                }
                Event::PromptLogprobs(prompt_logprobs) => {
                    assert!(self.prompt_logprobs.insert(id, prompt_logprobs).is_none())
                }
                Event::Pooled(_) => self.ended.push(id),
                Event::Failed(_) => self.failed.push(id),
            }
        }
        true
    }

    fn crash(&mut self) {
        self.in_flight.clear();
        self.shard.crash();
        self.scheduler.reset_after_crash();
    }

    fn drain(&mut self) {
        assert!((0..100_000).any(|_| !self.tick(2)), "the requests never end");
    }
}

fn config(windows: &[Option<u32>], pages: usize, prefill_tokens: usize) -> SchedulerConfig {
    let groups = windows.iter().map(|&window| CacheGroup { window }).collect();
    let layout = CacheLayout { page_tokens: PAGE as u32, groups, ..CacheLayout::default() };
    let (states, rope_switch, token_gap) = (None, None, TokenGap::Unlimited);
    SchedulerConfig {
        layout,
        pages,
        states,
        prefill_tokens,
        max_rows: 8,
        extra_logits: 6,
        speculate: 0,
        drafts_under_grammars: true,
        has_draft_model: false,
        rope_switch,
        token_gap,
    }
}

fn job(prompt: Vec<u32>, max_new_tokens: usize) -> Job {
    Job { prompt, max_new_tokens, ..Job::default() }
}

fn simulate(seed: u64, has_states: bool) -> Simulation {
    const MAX_LENGTH: usize = 70;
    let mut random = StdRng::seed_from_u64(seed);
    let window = Some(random.random_range(2..20));
    let windows = &[vec![None], vec![window], vec![window, None, window]][random.random_range(0..3)];
    let mut config = config(windows, 0, random.random_range(1..30));
    // From the least that the budgets allow.
    config.pages = config.layout.peak_pages(MAX_LENGTH, config.prefill_tokens) + random.random_range(0..3) * 20;
    config.max_rows = random.random_range(1..10);
    config.speculate = random.random_range(0..2) * random.random_range(1..8);
    config.has_draft_model = seed.is_multiple_of(3);
    config.rope_switch = random.random_bool(0.3).then(|| RopeSwitch { length: 25, is_dynamic: random.random() });
    config.token_gap = if random.random() { TokenGap::Auto } else { TokenGap::Unlimited };
    let api_keys = random.random_range(1..4);
    if has_states {
        let grows = random.random_bool(0.3);
        let tokens = grows.then(|| 2 * MAX_LENGTH + random.random_range(0..3) * 100);
        config.states = Some(StateBudget { slots: [2, 3, 6, 12, 60][random.random_range(0..5)], tokens });
        if grows || random.random_bool(0.2) {
            (config.layout.groups, config.pages) = (Vec::new(), 0);
        }
    }

    let mut sim = Simulation::new(config.clone());
    let mut jobs: Vec<Job> = Vec::new();
    let mut cancelled = Vec::new();
    for id in 0..30 {
        // Often an earlier conversation's start, or all of it with its answer.
        let mut prompt = Vec::new();
        if let Some(earlier) = jobs.get(random.random_range(0..=jobs.len())) {
            prompt = [earlier.prompt.clone(), alone(earlier, config.rope_switch)].concat();
            prompt.truncate(random.random_range(0..45));
        }
        let more = random.random_range(usize::from(prompt.is_empty())..15);
        prompt.extend((0..more).map(|_| random.random_range(1..VOCABULARY)));
        let max_new_tokens = random.random_range(1..=MAX_LENGTH - prompt.len());
        let sibling = jobs.last().filter(|_| random.random()).map(|job| (job.caller.clone(), job.priority));
        let own = Caller { key: random.random_range(0..api_keys), request: id, key_label: None };
        let (caller, priority) = sibling.unwrap_or((own, random.random_range(-1..2)));
        jobs.push(Job {
            caller,
            priority,
            eos_ids: vec![EOS],
            wants_prompt_logprobs: random.random_bool(0.2),
            ..job(prompt, max_new_tokens)
        });
        sim.scheduler.add(id, jobs[id as usize].clone());

        for _ in 0..random.random_range(0..3) * random.random_range(0..10) {
            sim.tick(random.random_range(1..=3));
        }
        if random.random_bool(0.03) {
            sim.crash();
        }
        if random.random_bool(0.2) {
            cancelled.push(random.random_range(0..=id));
            sim.scheduler.cancel(*cancelled.last().unwrap());
        }
    }
    sim.drain();

    for (id, job) in (0..).zip(&jobs) {
        let (found, expected) = (sim.generated.remove(&id).unwrap_or_default(), alone(job, config.rope_switch));
        if let Some(prompt_logprobs) = sim.prompt_logprobs.get(&id).filter(|_| config.rope_switch.is_none()) {
            let expected = job.prompt[1..].iter().zip(keys(&job.prompt, 0)).map(|(&id, key)| (id, key as u16 as f32));
            assert!(
                prompt_logprobs.iter().map(|score| (score.id, score.logprob)).eq(expected),
                "seed {seed}, request {id}"
            );
        }
        assert_eq!(sim.prompt_logprobs.contains_key(&id), job.wants_prompt_logprobs && !found.is_empty());
        // Two crashes in a row can fall on an innocent request.
        match cancelled.contains(&id) || sim.failed.contains(&id) {
            true => assert!(expected.starts_with(&found), "seed {seed}, request {id}"),
            false => assert_eq!((found, sim.ended.contains(&id)), (expected, true), "seed {seed}, request {id}"),
        }
    }
    let stats = sim.scheduler.stats();
    assert_eq!((stats.held_pages, stats.held_states, sim.shard.sequences.len()), (0, 0, 0), "seed {seed} leaks");
    sim
}

#[test]
fn every_request_ends_as_it_would_alone_and_no_page_leaks() {
    let sims: Vec<Simulation> = (0..400).map(|seed| simulate(seed, false)).collect();
    assert!(sims.iter().filter(|sim| sim.preemptions > 0).count() > 100);
    assert!(sims.iter().filter(|sim| sim.cached_tokens > 0).count() > 300);
    assert!(sims.iter().filter(|sim| sim.shard.accepted_drafts > 0).count() > 30);
    assert!(sims.iter().filter(|sim| sim.shard.own_drafts > 0).count() > 10);
    assert!(sims.iter().map(|sim| sim.failed.len()).sum::<usize>() < 10);
}

#[test]
fn only_sequences_that_may_draft_get_an_ngram_index() {
    let indexed = |requests: RequestId, constrained: bool| {
        let config = SchedulerConfig { speculate: 3, drafts_under_grammars: false, ..config(&[None], 200, 16) };
        let mut sim = Simulation::new(config);
        (0..requests).for_each(|id| sim.scheduler.add(id, Job { constrained, ..job(vec![7; 5], 30) }));
        while sim.scheduler.schedule().is_some() && sim.scheduler.in_flight.len() < 4 {}
        sim.scheduler.running.iter().filter(|run| !run.sequence.draft(3, None).is_empty()).count()
    };
    assert_eq!([indexed(2, false), indexed(2, true), indexed(8, false)], [2, 0, 0]);
}

#[test]
fn a_request_that_kills_the_shard_fails_alone() {
    let mut sim = Simulation::new(config(&[None], 200, 16));
    sim.poison = Some(9);
    let jobs = [job(vec![1; 5], 30), job([vec![2; 40], vec![9]].concat(), 30), job(vec![3; 9], 30), job(vec![9], 3)];
    (0..).zip(&jobs).for_each(|(id, job)| sim.scheduler.add(id, job.clone()));
    sim.drain();
    sim.failed.sort_unstable();
    assert_eq!((&sim.failed[..], sim.scheduler.stats().held_pages), (&[1, 3][..], 0));
    for id in [0, 2] {
        let expected = keys(&jobs[id].prompt, 0).last().map(|&key| next_token(key));
        assert_eq!((sim.generated[&(id as u64)].len(), sim.generated[&(id as u64)].first().copied()), (30, expected));
    }
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    let mut sim = Simulation::new(config(&[None], 200, 16));
    for id in 0..8 {
        sim.scheduler.add(id, job([vec![1; 40], vec![2 + id as u32; 3]].concat(), 1));
    }
    sim.drain();
    assert_eq!(sim.shard.computed_tokens, 40 + 8 * 3);
}

#[test]
fn a_stream_keeps_decoding_while_a_long_prompt_is_read() {
    let mut sim = Simulation::new(config(&[None], 200, 8));
    sim.scheduler.add(0, job(vec![1], 100));
    sim.scheduler.add(1, job(vec![2; 400], 1));
    for _ in 0..40 {
        sim.tick(2);
    }
    assert_eq!((sim.generated[&0].len(), sim.generated.get(&1)), (40, None));
}

#[test]
fn a_large_request_is_not_starved_by_small_ones() {
    let mut sim = Simulation::new(config(&[None], 20, 8));
    sim.scheduler.add(0, job(vec![1; 5], 5));
    sim.scheduler.add(1, job(vec![2; 75], 5));
    for id in 2..40 {
        sim.scheduler.add(id, job(vec![3; 5], 5));
        sim.tick(2);
    }
    assert_eq!(sim.ended[..2], [0, 1]);
}

#[test]
fn running_ahead_into_a_full_cache_loses_no_token() {
    let mut sim = Simulation::new(config(&[None], 32, 200));
    sim.scheduler.add(0, job(vec![1; 61], 60));
    sim.scheduler.add(1, job(vec![2; 64], 8));
    sim.drain();
    assert_eq!(sim.preemptions, 1);
}

#[test]
fn a_window_gives_old_pages_back() {
    let mut sim = Simulation::new(config(&[Some(8)], 200, 4));
    sim.scheduler.add(0, job(vec![1; 100], 100));
    while sim.tick(2) {
        assert!(sim.scheduler.stats().held_pages <= 4);
    }
    assert_eq!(sim.generated[&0].len(), 100);
}

fn with_image(digest: u8, bidirectional_images: bool) -> Job {
    let images = vec![JobImage { id: 0, digest: [digest; 32], spans: vec![Span { start: 10, end: 18 }] }];
    Job { images, bidirectional_images, ..job(vec![1; 19], 1) }
}

#[test]
fn a_prefix_is_shared_only_up_to_another_image_and_only_with_the_same_salt() {
    let mut sim = Simulation::new(config(&[None], 200, 16));
    let jobs = [
        with_image(1, false),
        with_image(2, false),
        with_image(1, false),
        Job { cache_salt: [7; 32], ..with_image(1, false) },
    ];
    let hits = (0..).zip(jobs).map(|(id, job)| {
        sim.scheduler.add(id, job);
        sim.drain();
        std::mem::take(&mut sim.cached_tokens)
    });
    assert_eq!(hits.collect::<Vec<_>>(), [0, 8, 16, 0]);
}

#[test]
fn no_chunk_or_prefix_hit_ends_inside_a_bidirectional_image() {
    let mut scheduler = Scheduler::new(config(&[None], 200, 8));
    scheduler.add(0, with_image(1, true));
    scheduler.add(1, with_image(1, true));
    let rows = std::iter::from_fn(|| scheduler.schedule()).flat_map(|step| step.rows);
    let chunks: Vec<_> = rows.map(|row| (row.sequence, row.position, row.tokens.len())).collect();
    assert_eq!(chunks, [(0, 0, 8), (0, 8, 2), (0, 10, 8), (0, 18, 1), (1, 8, 2), (1, 10, 8), (1, 18, 1)]);
}

#[test]
fn an_indivisible_input_waits_for_a_step_that_holds_it_whole_and_ends_with_its_vector() {
    let mut scheduler = Scheduler::new(config(&[], 0, 16));
    for (id, length) in (0..).zip([7, 6, 16, 2]) {
        scheduler.add(id, Job { pooled: Some(Default::default()), indivisible: true, ..job(vec![1; length], 1) });
    }
    let steps: Vec<_> = std::iter::from_fn(|| scheduler.schedule()).collect();
    let sizes: Vec<Vec<_>> = steps.iter().map(|step| step.rows.iter().map(|row| row.tokens.len()).collect()).collect();
    assert_eq!(sizes, [vec![7, 6, 2], vec![16]]);
    for step in steps {
        let vector = |row: &Row| Output { sequence: row.sequence, pooled: Some(vec![]), ..Output::default() };
        scheduler.complete(StepResult { outputs: step.rows.iter().map(vector).collect(), ..StepResult::default() });
    }
    let ended = scheduler.events().filter_map(|(id, event)| matches!(event, Event::Pooled(_)).then_some(id));
    assert_eq!(ended.collect::<Vec<_>>(), [0, 1, 3, 2]);
    assert_eq!(scheduler.stats().running, 0);
}

#[test]
fn the_shard_is_not_told_to_forget_a_run_that_it_never_saw() {
    let mut sim = Simulation::new(config(&[None], 200, 8));
    let mut at_a_page = with_image(1, true);
    at_a_page.images[0].spans = vec![Span { start: 8, end: 16 }];
    sim.scheduler.add(0, job(vec![1; 10], 1));
    sim.scheduler.add(1, at_a_page);
    sim.tick(2);
    assert_eq!((sim.scheduler.running.len(), sim.in_flight[0].rows.len()), (2, 1));
    sim.scheduler.cancel(1);
    sim.drain();
    assert_eq!((sim.scheduler.stats().held_pages, sim.shard.sequences.len()), (0, 0));
}

#[test]
fn cancelling_frees_pages_at_once() {
    let mut sim = Simulation::new(config(&[None], 200, 16));
    sim.scheduler.add(0, job(vec![1; 100], 100));
    sim.tick(2);
    assert_eq!(sim.scheduler.stats().held_pages, 8);
    sim.scheduler.cancel(0);
    assert_eq!(sim.scheduler.stats().held_pages, 0);
}
