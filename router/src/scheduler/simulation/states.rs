//! Models with recurrent layers.

use super::*;

/// A hybrid, a model of recurrent layers alone, and one whose states grow.
fn models(slots: usize) -> [Simulation; 3] {
    [(&[None][..], None), (&[], None), (&[], Some(10_000))].map(|(windows, tokens)| {
        let states = Some(StateBudget { slots, tokens });
        Simulation::new(SchedulerConfig { states, ..config(windows, 2_000 * windows.len(), 16) })
    })
}

impl Simulation {
    /// Serves one request. Gives the prompt tokens that it computed, and the prompt with its answer.
    fn serve(&mut self, prompt: Vec<u32>, new_tokens: usize) -> (usize, Vec<u32>) {
        let (id, job) = (self.ended.len() as RequestId, job(prompt.clone(), new_tokens));
        self.scheduler.add(id, job);
        self.drain();
        (prompt.len() - std::mem::take(&mut self.cached_tokens), [prompt, self.generated[&id].clone()].concat())
    }
}

#[test]
fn every_request_ends_as_it_would_alone_and_no_slot_leaks() {
    let sims: Vec<Simulation> = (0..300).map(|seed| simulate(seed, true)).collect();
    assert!(sims.iter().filter(|sim| sim.preemptions > 0).count() > 50);
    assert!(sims.iter().filter(|sim| sim.cached_tokens > 0).count() > 200);
    assert!(sims.iter().filter(|sim| sim.shard.accepted_drafts > 0).count() > 15);
    assert!(sims.iter().map(|sim| sim.failed.len()).sum::<usize>() < 10);
}

#[test]
fn a_repeated_prompt_a_next_turn_and_a_third_branch_recompute_at_most_two_pages() {
    for length in 120..120 + PAGE {
        // So few slots that no superseded checkpoint lasts.
        for mut sim in models(5) {
            let (_, whole) = sim.serve(vec![1; length], 30);
            assert!(sim.serve([whole, vec![2; 9]].concat(), 1).0 <= 9 + 2 * PAGE);
            sim.serve(vec![2; length], 30);
            assert!(sim.serve(vec![2; length], 1).0 <= 2 * PAGE);
            let branches = [1, 2, 4].map(|token| sim.serve([vec![3; length], vec![token; 50]].concat(), 1).0);
            assert!(branches[2] <= 50 + PAGE);
        }
    }
}

#[test]
fn a_next_turn_that_rewrites_the_prompts_last_tokens_starts_near_them() {
    for length in 120..120 + PAGE {
        for mut sim in models(4) {
            sim.serve(vec![1; length], 60);
            assert!(sim.serve([vec![1; length - PAGE / 2], vec![2; 20]].concat(), 1).0 <= 20 + PAGE);
        }
    }
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    for mut sim in models(20) {
        for id in 0..8 {
            sim.scheduler.add(id, job([vec![1; 40], vec![2 + id as u32; 7]].concat(), 1));
        }
        sim.drain();
        assert_eq!(sim.shard.computed_tokens, 40 + 8 * 7);
    }
}

#[test]
fn a_long_answer_evicts_no_other_prompts_checkpoints() {
    for mut sim in models(8) {
        sim.serve(vec![1; 50], 1);
        sim.serve(vec![2; 5], 400);
        assert_eq!(sim.serve(vec![1; 50], 1).0, 2);
    }
}

#[test]
fn a_preempted_sequence_resumes_from_its_last_checkpoint() {
    let states = Some(StateBudget { slots: 30, tokens: None });
    let mut sim = Simulation::new(SchedulerConfig { states, ..config(&[None], 32, 200) });
    sim.scheduler.add(0, job(vec![1; 41], 24));
    sim.scheduler.add(1, job(vec![2; 44], 40));
    sim.drain();
    assert!(sim.preemptions == 1 && sim.cached_tokens >= 56, "{} {}", sim.preemptions, sim.cached_tokens);
}
