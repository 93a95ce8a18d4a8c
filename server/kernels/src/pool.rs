//! A persistent thread pool that runs a list of stages, each split into tasks.
//!
//! The caller is worker zero. Each worker starts on its own partition of a stage, so that it streams through
//! memory in order, and then takes what the others have not reached. A stage ends when its tasks are done,
//! not when all workers have arrived, so a worker that the system has put aside holds nobody up.
//!
//! Nothing that a worker must do grows with the number of workers. It looks at other partitions only while it waits,
//! reports to a counter that few others share, and wakes at most two others.

use std::hint::spin_loop;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use crate::format::Upcoming;

/// Long enough to bridge a forward pass and its sampling; short enough to leave the core to the router.
const SPIN_BEFORE_PARKING: Duration = Duration::from_micros(50);
const SPINS_BEFORE_YIELDING: usize = 400;
/// So many partitions count their finished tasks together.
const GROUP: usize = 8;

#[derive(Default)]
pub struct Worker {
    index: usize,
    count: usize,
    starts_partition: bool,
    scratch: Vec<f32>,
    /// What it prefetches while it waits for a stage to end.
    pub upcoming: Upcoming,
}

impl Worker {
    /// The tasks that this worker starts on.
    pub fn partition(&self, tasks: usize) -> Range<usize> {
        partition(tasks, self.index, self.count)
    }

    /// Whether the task in hand is the first of its own partition.
    pub fn starts_partition(&self) -> bool {
        self.starts_partition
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
struct CacheLine<T>(T);

type Body<'a> = dyn Fn(usize, usize, &mut Worker) + 'a;

struct Job {
    /// Only followed for a claimed task. `Pool::run` returns after the last task, so it is alive then.
    body: *const Body<'static>,
    tasks: Vec<usize>,
    /// For each partition: a stage in the high half, and in the low half how many tasks are claimed in that stage.
    claimed: Vec<CacheLine<AtomicU64>>,
    /// For each group of partitions: its finished tasks of the current stage, until all are added to `done`.
    finished: Vec<CacheLine<AtomicUsize>>,
    /// Over all stages.
    done: CacheLine<AtomicUsize>,
}

// SAFETY: `Pool::run` requires that `body` may be called from any thread.
unsafe impl Send for Job {}
unsafe impl Sync for Job {}

impl Job {
    fn work(&self, worker: &mut Worker) {
        let mut due = 0;
        for (stage, &tasks) in self.tasks.iter().enumerate() {
            due += tasks;
            // A lone task stays with the caller: moving its data would cost more than waiting.
            let others = if tasks > 1 { worker.count - 1 } else { 0 };
            let mut owners = (worker.index..worker.count).chain(0..worker.index).take(1 + others);
            let mut spins = 0;
            while self.done.0.load(Ordering::Acquire) < due {
                match owners.next() {
                    Some(owner) => self.drain(stage, owner, worker),
                    None if worker.upcoming.fetch() => {}
                    None if spins < SPINS_BEFORE_YIELDING => {
                        spins += 1;
                        spin_loop();
                    }
                    None => thread::yield_now(),
                }
            }
            worker.upcoming.fetch_start();
        }
    }

    /// Runs what is left of the partition of `owner`.
    fn drain(&self, stage: usize, owner: usize, worker: &mut Worker) {
        let (tasks, mut count) = (self.tasks[stage], 0);
        let own = partition(tasks, owner, worker.count);
        while let Some(claimed) = self.claim(stage, owner, own.len()) {
            worker.starts_partition = claimed == 0 && owner == worker.index;
            // SAFETY: see `body`.
            unsafe { (*self.body)(stage, own.start + claimed, worker) };
            count += 1;
        }
        if count == 0 {
            return;
        }
        let (group, start) =
            (owner / GROUP, |owner: usize| partition(tasks, owner.min(worker.count), worker.count).start);
        let (finished, in_group) = (&self.finished[group].0, start((group + 1) * GROUP) - start(group * GROUP));
        if finished.fetch_add(count, Ordering::AcqRel) + count == in_group {
            // Nobody adds to it again before `done` has ended the stage.
            finished.store(0, Ordering::Relaxed);
            self.done.0.fetch_add(in_group, Ordering::Release);
        }
    }

    /// The place of the next free task in a partition of `length`. A worker that is late for its stage gets none.
    fn claim(&self, stage: usize, owner: usize, length: usize) -> Option<usize> {
        let first = (stage as u64) << 32;
        let next = |claimed: u64| Some(claimed.max(first) + 1).filter(|&next| next <= first + length as u64);
        let claimed = self.claimed[owner].0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next).ok()?;
        Some(claimed.saturating_sub(first) as usize)
    }
}

#[derive(Default)]
struct JobSlot {
    /// Rises with every change to `job`.
    version: AtomicUsize,
    /// `None`, once changed, tells the workers to end.
    job: RwLock<Option<Arc<Job>>>,
    /// Of the workers from the first on.
    threads: OnceLock<Vec<Thread>>,
}

impl JobSlot {
    /// The workers form a binary tree.
    fn wake_after(&self, worker: usize) {
        let threads = self.threads.get().map_or(&[][..], Vec::as_slice);
        threads.iter().skip(2 * worker).take(2).for_each(Thread::unpark);
    }
}

pub struct Pool {
    slot: Arc<JobSlot>,
    caller: Worker,
    threads: Vec<JoinHandle<()>>,
}

impl Pool {
    pub fn new(threads: usize) -> io::Result<Self> {
        let worker = |index| Worker { index, count: threads.max(1), ..Worker::default() };
        let mut pool = Self { slot: Arc::default(), caller: worker(0), threads: Vec::new() };
        for index in 1..threads {
            let (slot, worker) = (pool.slot.clone(), worker(index));
            pool.threads.push(thread::Builder::new().name("kernels".into()).spawn(move || serve(&slot, worker))?);
        }
        pool.slot.threads.get_or_init(|| pool.threads.iter().map(|handle| handle.thread().clone()).collect());
        Ok(pool)
    }

    /// Calls `body(stage, task, worker)` for each of `tasks[stage]` tasks, stage after stage.
    ///
    /// # Safety
    ///
    /// `body` must be safe to call from several threads at once, for different tasks of one stage.
    pub unsafe fn run(&mut self, tasks: Vec<usize>, body: &Body) {
        let workers = self.caller.count;
        let job = Arc::new(Job {
            body: std::mem::transmute::<*const Body, *const Body<'static>>(body),
            claimed: (0..workers).map(|_| CacheLine::default()).collect(),
            finished: (0..workers.div_ceil(GROUP)).map(|_| CacheLine::default()).collect(),
            done: CacheLine::default(),
            tasks,
        });
        if job.tasks.iter().any(|&tasks| tasks > 1) {
            self.publish(Some(job.clone()));
        }
        job.work(&mut self.caller);
    }

    fn publish(&self, job: Option<Arc<Job>>) {
        *self.slot.job.write().unwrap_or_else(PoisonError::into_inner) = job;
        self.slot.version.fetch_add(1, Ordering::Release);
        self.slot.wake_after(0);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.publish(None);
        for thread in self.threads.drain(..) {
            thread.thread().unpark();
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
        slot.wake_after(worker.index);
        let Some(job) = slot.job.read().unwrap_or_else(PoisonError::into_inner).clone() else { return };
        work_or_abort(&job, &mut worker);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, Mutex};

    use super::*;

    #[test]
    fn every_task_runs_once_and_after_the_stage_before() {
        let tasks = vec![7, 0, 1, 64, 2, 33];
        for threads in [1, 2, 5, 19] {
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

    #[test]
    fn every_worker_is_woken() {
        let (mut pool, all_there) = (Pool::new(19).unwrap(), Barrier::new(19));
        for _ in 0..3 {
            thread::sleep(SPIN_BEFORE_PARKING * 100);
            let workers = Mutex::new(Vec::new());
            let body = |_, _, worker: &mut Worker| {
                all_there.wait();
                workers.lock().unwrap().push(worker.index);
            };
            // SAFETY: the body only takes locks.
            unsafe { pool.run(vec![19], &body) };
            let mut workers = workers.into_inner().unwrap();
            workers.sort_unstable();
            assert_eq!(workers, Vec::from_iter(0..19));
        }
    }
}
