//! A barrier between processes that share memory.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{hint, thread};

/// Ranks that are in step arrive within this time of each other. After it, a waiting rank offers its core.
const SPIN: Duration = Duration::from_micros(20);
/// After this, it lets its core rest: the other rank is loading something, or has gone.
const YIELD: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(50);
const PATIENCE: Duration = Duration::from_millis(100);

/// How many barriers one process has reached.
#[repr(C, align(64))]
pub struct Arrivals(AtomicUsize);

/// Says that `own` has reached barrier `number`, and tells whether `all` did so soon. If so, it sees all that they
/// wrote before. If not, it may be called again.
pub fn wait(all: &[Arrivals], own: usize, number: usize) -> bool {
    all[own].0.store(number, Ordering::Release);
    let start = Instant::now();
    while all.iter().any(|arrivals| arrivals.0.load(Ordering::Acquire) < number) {
        match start.elapsed() {
            waited if waited < SPIN => hint::spin_loop(),
            waited if waited < YIELD => thread::yield_now(),
            waited if waited < PATIENCE => thread::sleep(NAP),
            _ => return false,
        }
    }
    true
}
