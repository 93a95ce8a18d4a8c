//! Who waits for whom, by the mock shard's clock.

use std::time::Duration;

use super::*;

/// With the sizes of a small model on a CPU.
fn paced(max_rows: usize) -> Simulation {
    Simulation::new(SchedulerConfig { token_gap: TokenGap::Auto, max_rows, ..config(&[None], 20_000, 256) })
}

/// No two ids give prompts with a page in common.
fn request(key: usize, id: RequestId, length: usize, new_tokens: usize) -> Job {
    let caller = Caller { key, request: id, key_label: None };
    Job { caller, ..job(vec![10 + id as u32; length], new_tokens) }
}

/// Clients that each send their next request when the last has ended.
struct Clients {
    /// With when each was sent.
    open: Vec<Option<(RequestId, f64)>>,
    latencies: Vec<f64>,
}

impl Clients {
    fn new(count: usize) -> Self {
        Self { open: vec![None; count], latencies: Vec::new() }
    }

    fn send(&mut self, sim: &mut Simulation, next_id: &mut RequestId, mut request: impl FnMut(RequestId) -> Job) {
        for open in &mut self.open {
            if open.is_none_or(|(id, _)| sim.ended.iter().rev().take(300).any(|&ended| ended == id)) {
                self.latencies.extend(open.map(|(_, sent)| sim.seconds - sent));
                *next_id += 1;
                sim.scheduler.add(*next_id, request(*next_id));
                *open = Some((*next_id, sim.seconds));
            }
        }
    }
}

impl Simulation {
    /// Adds a request, and gives the seconds until it has ended.
    fn time(&mut self, id: RequestId, job: Job) -> f64 {
        let began = self.seconds;
        self.scheduler.add(id, job);
        while !self.ended.contains(&id) {
            assert!(self.tick(2));
        }
        self.seconds - began
    }
}

#[test]
fn a_short_prompt_passes_long_ones_after_at_most_one_chunk() {
    let mut sim = paced(8);
    (0..3).for_each(|id| sim.scheduler.add(id, request(0, id, 2000, 1)));
    sim.tick(2);
    assert!(sim.in_flight.is_empty() && sim.time(3, request(0, 3, 2, 2)) < step_seconds(128));
    sim.drain();
    assert_eq!(sim.ended, [3, 0, 1, 2]);
}

#[test]
fn a_long_prompts_chunk_is_a_32nd_of_it_but_at_least_half_a_step() {
    for (length, chunk) in [(256, 256), (4000, 128), (6400, 200), (9000, 256)] {
        let mut sim = paced(8);
        sim.scheduler.add(0, request(0, 0, length, 1));
        assert_eq!(sim.scheduler.schedule().unwrap().rows[0].tokens.len(), chunk);
    }
}

#[test]
fn a_stream_keeps_its_gap_beside_long_prompts_which_take_little_longer() {
    let target = TokenGap::Target(Duration::from_millis(40));
    for (token_gap, expected) in [(TokenGap::Auto, 3.4 * step_seconds(1)), (target, 0.04)] {
        let mut sim = Simulation::new(SchedulerConfig { token_gap, ..config(&[None], 2_000, 256) });
        let alone = sim.time(0, request(0, 0, 2000, 1));
        sim.scheduler.add(1, request(0, 1, 1, 1000));
        sim.scheduler.add(2, request(0, 2, 2000, 1));
        let seconds = sim.time(3, request(0, 3, 2000, 1));
        let gap = seconds / sim.generated[&1].len() as f64;
        assert!((0.9..=1.0).contains(&(gap / expected)) && seconds < 2.0 * 1.5 * alone, "{gap} {seconds} {alone}");
    }
}

#[test]
fn spans_that_cannot_be_split_keep_the_gap_on_average() {
    let mut sim = paced(8);
    sim.scheduler.add(0, request(0, 0, 1, 1000));
    let span = |id| {
        let images = vec![JobImage { id, digest: [0; 32], spans: vec![Span { start: 0, end: 200 }] }];
        Job { images, bidirectional_images: true, ..request(0, id, 200, 1) }
    };
    let seconds: f64 = (1..20).map(|id| sim.time(id, span(id))).sum();
    assert!(seconds / (sim.generated[&0].len() as f64) < 4.0 * step_seconds(1));
}

#[test]
fn a_key_with_two_clients_is_slowed_little_by_one_with_many_which_keeps_most_of_its_speed() {
    for max_rows in [16, 128] {
        let run = |few, many| {
            let (mut sim, mut keys, mut id) = (paced(max_rows), [Clients::new(few), Clients::new(many)], 0);
            while sim.seconds < 8.0 {
                keys[1].send(&mut sim, &mut id, |id| request(1, id, 24, 16));
                keys[0].send(&mut sim, &mut id, |id| request(0, id, 24, 16));
                sim.tick(2);
            }
            keys[0].latencies.sort_by(f64::total_cmp);
            (keys[0].latencies.get(keys[0].latencies.len() / 2).copied().unwrap_or(0.0), sim.ended.len())
        };
        let ((alone, _), (shared, answers), (_, most)) = (run(2, 0), run(2, 64), run(0, 64));
        assert!(shared < 2.6 * alone && 3 * answers > 2 * most, "{shared} {alone} {answers} {most}");
    }
}

#[test]
fn keys_that_both_ask_for_more_than_there_is_get_the_same_tokens() {
    for max_rows in [1, 8] {
        let (mut sim, mut keys, mut id) = (paced(max_rows), [Clients::new(10), Clients::new(60)], 0);
        for _ in 0..1500 {
            keys[0].send(&mut sim, &mut id, |id| request(0, id, 4, 5));
            keys[1].send(&mut sim, &mut id, |id| request(1, id, 8, 10));
            sim.tick(2);
        }
        let ratio = keys[0].latencies.len() as f64 / (2 * keys[1].latencies.len()) as f64;
        assert!((0.75..1.25).contains(&ratio), "{max_rows} places: {ratio}");
    }
}

#[test]
fn a_request_for_many_answers_gives_up_a_place_and_loses_no_token() {
    let (mut sim, many) = (paced(8), request(0, 0, 9, 200));
    (0..30).for_each(|id| sim.scheduler.add(id, many.clone()));
    (0..10).for_each(|_| _ = sim.tick(2));
    assert!(sim.time(30, request(0, 30, 2, 2)) < 5.0 * step_seconds(10));
    sim.drain();
    assert_eq!((sim.preemptions, sim.generated.values().filter(|tokens| tokens.len() == 200).count()), (1, 30));
}

#[test]
fn priority_orders_a_keys_own_requests_and_no_other_keys() {
    let mut sim = paced(1);
    for (id, (key, priority)) in (0..).zip([(0, 5), (0, 0), (0, -5), (0, 0), (1, 9)]) {
        sim.scheduler.add(id, Job { priority, ..request(key, id, 3, 2) });
    }
    sim.drain();
    assert_eq!(sim.ended, [2, 4, 1, 3, 0]);
}

/// Under a load that never ends, of requests that are all shorter, more urgent or of another key.
#[test]
fn nothing_starves() {
    for seed in 0..60 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut config = config(&[None], 0, random.random_range(16..40));
        config.pages = config.layout.peak_pages(210, config.prefill_tokens) + random.random_range(0..3) * 40;
        (config.max_rows, config.token_gap) = (random.random_range(1..10), TokenGap::Auto);
        config.states =
            random.random_bool(0.3).then(|| StateBudget { slots: random.random_range(2..12), tokens: None });
        let (mut sim, mut others, mut id) = (Simulation::new(config), Clients::new(12), 3);
        let (keys, priority) = (random.random_range(1..4), -random.random_range(0..2));
        let images = vec![JobImage { id: 0, digest: [0; 32], spans: vec![Span { start: 20, end: 26 }] }];
        let mut victims = vec![
            request(0, 0, 200, 10),
            Job { wants_prompt_logprobs: true, images, bidirectional_images: true, ..request(0, 1, 90, 3) },
            Job { priority: 7, ..request(keys - 1, 2, 2, 40) },
        ];
        let ended = (0..20_000).any(|tick| {
            others.send(&mut sim, &mut id, |id| {
                let other =
                    request(random.random_range(0..keys), id, random.random_range(1..40), random.random_range(1..4));
                Job { priority, ..other }
            });
            for (victim, job) in (0..).zip(victims.extract_if(.., |_| tick == 20)) {
                sim.scheduler.add(victim, Job { caller: Caller { request: id + 1, ..job.caller.clone() }, ..job });
                id += 1;
            }
            assert!(sim.tick(2), "seed {seed} stalls");
            (0..3).all(|victim| {
                sim.generated.get(&victim).is_some_and(|tokens| tokens.len() == [10, 3, 40][victim as usize])
            })
        });
        assert!(ended, "seed {seed}");
    }
}
