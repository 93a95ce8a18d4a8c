//! A persistent thread pool that runs a list of stages, each split into tasks.
//!
//! The caller is worker zero. Each worker starts on its own partition of a stage, so that it streams through
//! memory in order, and then takes what the others have not reached. A stage ends when its tasks are done,
//! not when all workers have arrived, so a worker that the system has put aside holds nobody up.

use std::hint::spin_loop;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Long enough to bridge a forward pass and its sampling; short enough to leave the core to the router.
const SPIN_BEFORE_PARKING: Duration = Duration::from_micros(50);
const SPINS_BEFORE_YIELDING: usize = 400;

pub struct Worker {
    index: usize,
    count: usize,
    ends_partition: bool,
    scratch: Vec<f32>,
}

impl Worker {
    /// The tasks that this worker starts on.
    pub fn partition(&self, tasks: usize) -> Range<usize> {
        partition(tasks, self.index, self.count)
    }

    /// Whether the task in hand is the last of a partition.
    pub fn ends_partition(&self) -> bool {
        self.ends_partition
    }

    /// Buffers of the given lengths, each on a cache line, with arbitrary contents.
    pub fn scratch<const N: usize>(&mut self, lengths: [usize; N]) -> [&mut [f32]; N] {
        let needed = lengths.iter().map(|length| length.next_multiple_of(16)).sum::<usize>() + 16;
        if self.scratch.len() < needed {
            self.scratch.resize(needed, 0.0);
        }
        let skip = self.scratch.as_ptr().align_offset(64);
        let mut rest = &mut self.scratch[skip..];
        lengths.map(|length| {
            let (part, after) = std::mem::take(&mut rest).split_at_mut(length.next_multiple_of(16));
            rest = after;
            &mut part[..length]
        })
    }
}

/// Rounds up, so that a single task falls to the caller.
fn partition(tasks: usize, worker: usize, workers: usize) -> Range<usize> {
    (tasks * worker).div_ceil(workers)..(tasks * (worker + 1)).div_ceil(workers)
}

#[derive(Default)]
#[repr(align(64))]
struct Counter(AtomicUsize);

type Body<'a> = dyn Fn(usize, usize, &mut Worker) + 'a;

struct Job {
    /// Only followed for a claimed task. `Pool::run` returns after the last task, so it is alive then.
    body: *const Body<'static>,
    tasks: Vec<usize>,
    /// `[stage][worker]`: tasks claimed from that worker's partition.
    claimed: Vec<Counter>,
    done: Vec<Counter>,
}

// SAFETY: `Pool::run` requires that `body` may be called from any thread.
unsafe impl Send for Job {}
unsafe impl Sync for Job {}

impl Job {
    fn work(&self, worker: &mut Worker) {
        for (stage, &tasks) in self.tasks.iter().enumerate() {
            let done = &self.done[stage].0;
            for owner in (worker.index..worker.count).chain(0..worker.index) {
                let partition = partition(tasks, owner, worker.count);
                // A lone task stays with the caller: moving its data would cost more than waiting.
                if partition.is_empty() || (tasks == 1 && owner != worker.index) {
                    continue;
                }
                let claimed = &self.claimed[stage * worker.count + owner].0;
                let mut finished = 0;
                while claimed.load(Ordering::Relaxed) < partition.len() {
                    let task = partition.start + claimed.fetch_add(1, Ordering::Relaxed);
                    if task < partition.end {
                        worker.ends_partition = task + 1 == partition.end;
                        // SAFETY: see `body`.
                        unsafe { (*self.body)(stage, task, worker) };
                        finished += 1;
                    }
                }
                if finished > 0 {
                    done.fetch_add(finished, Ordering::Release);
                }
            }
            let mut spins = 0;
            while done.load(Ordering::Acquire) < tasks {
                spins += 1;
                if spins < SPINS_BEFORE_YIELDING { spin_loop() } else { thread::yield_now() }
            }
        }
    }
}

#[derive(Default)]
struct JobSlot {
    /// Rises with every change to `job`.
    version: AtomicUsize,
    /// `None`, once changed, tells the workers to end.
    job: Mutex<Option<Arc<Job>>>,
}

pub struct Pool {
    slot: Arc<JobSlot>,
    caller: Worker,
    threads: Vec<JoinHandle<()>>,
}

impl Pool {
    pub fn new(threads: usize) -> io::Result<Self> {
        let worker = |index| Worker { index, count: threads.max(1), ends_partition: false, scratch: Vec::new() };
        let mut pool = Self { slot: Arc::default(), caller: worker(0), threads: Vec::new() };
        for index in 1..threads {
            let (slot, worker) = (pool.slot.clone(), worker(index));
            pool.threads.push(thread::Builder::new().name("kernels".into()).spawn(move || serve(&slot, worker))?);
        }
        Ok(pool)
    }

    /// Calls `body(stage, task, worker)` for each of `tasks[stage]` tasks, stage after stage.
    ///
    /// # Safety
    ///
    /// `body` must be safe to call from several threads at once, for different tasks of one stage.
    pub unsafe fn run(&mut self, tasks: Vec<usize>, body: &Body) {
        let counters = |count| (0..count).map(|_| Counter::default()).collect();
        let job = Arc::new(Job {
            body: std::mem::transmute::<*const Body, *const Body<'static>>(body),
            claimed: counters(tasks.len() * self.caller.count),
            done: counters(tasks.len()),
            tasks,
        });
        if job.tasks.iter().any(|&tasks| tasks > 1) {
            self.publish(Some(job.clone()));
        }
        job.work(&mut self.caller);
    }

    fn publish(&self, job: Option<Arc<Job>>) {
        *self.slot.job.lock().unwrap_or_else(PoisonError::into_inner) = job;
        self.slot.version.fetch_add(1, Ordering::Release);
        for thread in &self.threads {
            thread.thread().unpark();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.publish(None);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

/// `extern "C"` turns a panic into an abort. Unwinding would leave the caller waiting for the task forever.
extern "C" fn work_or_abort(job: &Job, worker: &mut Worker) {
    job.work(worker);
}

fn serve(slot: &JobSlot, mut worker: Worker) {
    let mut seen = 0;
    loop {
        let idle_since = Instant::now();
        while slot.version.load(Ordering::Acquire) == seen {
            if idle_since.elapsed() < SPIN_BEFORE_PARKING { spin_loop() } else { thread::park() }
        }
        seen = slot.version.load(Ordering::Acquire);
        let Some(job) = slot.job.lock().unwrap_or_else(PoisonError::into_inner).clone() else { return };
        work_or_abort(&job, &mut worker);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_and_after_the_stage_before() {
        let tasks = vec![7, 0, 1, 64, 2, 33];
        for threads in [1, 2, 5] {
            let mut pool = Pool::new(threads).unwrap();
            for _ in 0..200 {
                let log = Mutex::new(Vec::new());
                // SAFETY: the body only takes a lock.
                unsafe { pool.run(tasks.clone(), &|stage, task, _| log.lock().unwrap().push((stage, task))) };
                let mut log = log.into_inner().unwrap();
                assert!(log.is_sorted_by_key(|(stage, _)| *stage));
                log.sort_unstable();
                let all = tasks.iter().enumerate().flat_map(|(stage, &n)| (0..n).map(move |task| (stage, task)));
                assert_eq!(log, all.collect::<Vec<_>>());
            }
        }
    }
}
