//! This process's limit on open files, and how its allocator gives memory back.

use std::mem::MaybeUninit;

/// Kept from clients: for the shards' sockets and pipes, a restart, the metrics port and the trace collector.
const RESERVED_FILES: u64 = 128;
/// The usual soft limit.
const DEFAULT_FILES: u64 = 1024;

fn file_limit() -> Option<libc::rlimit> {
    let mut limit = MaybeUninit::uninit();
    // SAFETY: the call fills the structure if it succeeds.
    unsafe { (libc::getrlimit(libc::RLIMIT_NOFILE, limit.as_mut_ptr()) == 0).then(|| limit.assume_init()) }
}

/// The soft limit is low only for the sake of programs that call `select`.
pub fn raise_file_limit() {
    if let Some(limit) = file_limit() {
        // SAFETY: the call only reads the structure.
        unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit }) };
    }
}

/// How many files clients' connections may take.
pub fn files_for_clients() -> usize {
    let files = file_limit().map_or(DEFAULT_FILES, |limit| limit.rlim_cur);
    (files - RESERVED_FILES.min(files / 2)).try_into().unwrap_or(usize::MAX)
}

/// Left to itself, glibc raises this threshold to the largest block that was freed, and each thread's arena then
/// keeps a large request's memory for good.
pub fn return_large_blocks() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this only sets a parameter of the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10)
    };
}
