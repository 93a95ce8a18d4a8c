//! Tells a shard that hangs from one that is busy or has nothing to do.

use std::time::{Duration, Instant};

use crate::types::Problem;

/// One running and one waiting at the shard, so that it never waits for the router.
pub const STEPS_IN_FLIGHT: usize = 2;
/// An idle shard gets an empty step at least this often, which shows whether it hangs.
const HEARTBEAT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
struct Heard {
    results: usize,
    last: Instant,
}

pub struct Watch {
    step_timeout: Duration,
    sent: usize,
    /// When the first rank could begin the step whose result is due.
    since: Instant,
    /// By rank.
    heard: Vec<Heard>,
}

impl Watch {
    pub fn new(ranks: usize, step_timeout: Duration, now: Instant) -> Self {
        Self { step_timeout, sent: 0, since: now, heard: vec![Heard { results: 0, last: now }; ranks] }
    }

    /// From one `check` to the next.
    pub fn period(&self) -> Duration {
        HEARTBEAT.min(self.step_timeout / 4)
    }

    pub fn is_idle(&self) -> bool {
        self.heard[0].results >= self.sent
    }

    pub fn step_sent(&mut self, now: Instant) {
        if self.is_idle() {
            self.since = now;
        }
        self.sent += 1;
    }

    pub fn result_came(&mut self, rank: usize, now: Instant) {
        self.heard[rank] = Heard { results: self.heard[rank].results + 1, last: now };
        if rank == 0 {
            self.since = now;
        }
    }

    pub fn check(&self, now: Instant) -> Result<(), Problem> {
        // An empty step has no collective, in which the first rank would wait for the others.
        let first = self.heard[0];
        let is_silent = |rank: &Heard| {
            rank.results + STEPS_IN_FLIGHT <= first.results && first.last > rank.last + self.step_timeout + HEARTBEAT
        };
        let silent = self.heard.iter().position(is_silent);
        let is_late = !self.is_idle() && now >= self.since + self.step_timeout;
        if silent.is_some() || is_late { Err(hang(self.step_timeout, silent)) } else { Ok(()) }
    }
}

pub fn hang(step_timeout: Duration, rank: Option<usize>) -> Problem {
    let which = rank.map(|rank| format!(" (rank {rank})")).unwrap_or_default();
    let cause = format!("The shard hangs: a step took more than {step_timeout:?}{which}");
    Problem::new(cause, "If steps are just that slow here, raise --step-timeout")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With a timeout of ten seconds, and a clock that counts seconds from its start.
    fn watch(ranks: usize) -> (Watch, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        (Watch::new(ranks, Duration::from_secs(10), start), move |seconds| start + Duration::from_secs(seconds))
    }

    #[test]
    fn a_step_is_timed_from_the_end_of_the_one_before() {
        let (mut watch, at) = watch(1);
        watch.step_sent(at(0));
        watch.step_sent(at(1));
        assert!(watch.check(at(10)).is_err());
        watch.result_came(0, at(9));
        assert!(watch.check(at(18)).is_ok());
        assert!(watch.check(at(19)).is_err());
    }

    #[test]
    fn time_without_a_step_as_when_images_are_loaded_again_does_not_count() {
        let (mut watch, at) = watch(1);
        watch.step_sent(at(0));
        watch.result_came(0, at(1));
        assert!(watch.check(at(100)).is_ok());
        watch.step_sent(at(100));
        assert!(watch.check(at(109)).is_ok());
        assert!(watch.check(at(110)).is_err());
    }

    #[test]
    fn a_rank_that_falls_silent_while_the_others_answer_is_named() {
        let (mut watch, at) = watch(3);
        let verdicts = [5, 10, 15, 20].map(|second| {
            watch.step_sent(at(second));
            watch.result_came(0, at(second));
            watch.result_came(1, at(second));
            watch.check(at(second)).err().map(|problem| problem.cause.ends_with("(rank 2)"))
        });
        assert_eq!(verdicts, [None, None, None, Some(true)]);
    }
}
