//! Tells a shard that hangs from one that is busy or has nothing to do.

use std::time::{Duration, Instant};

use crate::types::Problem;

/// One running and one waiting at the shard, so that it never waits for the router.
pub const STEPS_IN_FLIGHT: usize = 2;
/// An idle shard gets an empty step at least this often, which shows whether it hangs.
const HEARTBEAT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
struct RankProgress {
    results: usize,
    last: Instant,
}

pub struct Watchdog {
    step_timeout: Duration,
    sent: usize,
    /// When the first rank could begin the step whose result is due.
    since: Instant,
    /// By rank.
    progress: Vec<RankProgress>,
}

impl Watchdog {
    pub fn new(ranks: usize, step_timeout: Duration, now: Instant) -> Self {
        Self { step_timeout, sent: 0, since: now, progress: vec![RankProgress { results: 0, last: now }; ranks] }
    }

    /// From one `check` to the next.
    pub fn period(&self) -> Duration {
        HEARTBEAT.min(self.step_timeout / 4)
    }

    pub fn is_idle(&self) -> bool {
        self.progress[0].results >= self.sent
    }

    pub fn step_sent(&mut self, now: Instant) {
        if self.is_idle() {
            self.since = now;
        }
        self.sent += 1;
    }

    pub fn result_received(&mut self, rank: usize, now: Instant) {
        self.progress[rank] = RankProgress { results: self.progress[rank].results + 1, last: now };
        if rank == 0 {
            self.since = now;
        }
    }

    pub fn check(&self, now: Instant) -> Result<(), Problem> {
        // An empty step has no collective, in which the first rank would wait for the others.
        let first = self.progress[0];
        let is_silent = |rank: &RankProgress| {
            rank.results + STEPS_IN_FLIGHT <= first.results && first.last > rank.last + self.step_timeout + HEARTBEAT
        };
        let silent = self.progress.iter().position(is_silent);
        let is_late = !self.is_idle() && now >= self.since + self.step_timeout;
        if silent.is_some() || is_late { Err(timeout_problem(self.step_timeout, silent)) } else { Ok(()) }
    }
}

pub fn timeout_problem(step_timeout: Duration, rank: Option<usize>) -> Problem {
    let which = rank.map(|rank| format!(" (rank {rank})")).unwrap_or_default();
    let cause = format!("The shard hangs: a step took more than {step_timeout:?}{which}");
    Problem::new(cause, "If steps are just that slow here, raise --step-timeout")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With a timeout of ten seconds, and a clock that counts seconds from its start.
    fn watchdog(ranks: usize) -> (Watchdog, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        (Watchdog::new(ranks, Duration::from_secs(10), start), move |seconds| start + Duration::from_secs(seconds))
    }

    #[test]
    fn a_step_is_timed_from_the_end_of_the_one_before() {
        let (mut watchdog, at) = watchdog(1);
        watchdog.step_sent(at(0));
        watchdog.step_sent(at(1));
        assert!(watchdog.check(at(10)).is_err());
        watchdog.result_received(0, at(9));
        assert!(watchdog.check(at(18)).is_ok());
        assert!(watchdog.check(at(19)).is_err());
    }

    #[test]
    fn time_without_a_step_as_when_images_are_loaded_again_does_not_count() {
        let (mut watchdog, at) = watchdog(1);
        watchdog.step_sent(at(0));
        watchdog.result_received(0, at(1));
        assert!(watchdog.check(at(100)).is_ok());
        watchdog.step_sent(at(100));
        assert!(watchdog.check(at(109)).is_ok());
        assert!(watchdog.check(at(110)).is_err());
    }

    #[test]
    fn a_rank_that_falls_silent_while_the_others_answer_is_named() {
        let (mut watchdog, at) = watchdog(3);
        let results = [5, 10, 15, 20].map(|second| {
            watchdog.step_sent(at(second));
            watchdog.result_received(0, at(second));
            watchdog.result_received(1, at(second));
            watchdog.check(at(second)).err().map(|problem| problem.cause.ends_with("(rank 2)"))
        });
        assert_eq!(results, [None, None, None, Some(true)]);
    }
}
