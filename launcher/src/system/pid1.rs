//! As a container's first process, the launcher inherits every orphan, such as a killed shard's compilers.

use std::mem::MaybeUninit;
use std::process::ExitCode;
use std::ptr::null_mut;

/// As PID 1, stays behind to pass on signals and to reap, and gives the exit code of the child that does the work.
/// In that child, and as any other process, returns `None` at once. To be called before any thread is started.
pub fn run_as_init() -> Option<ExitCode> {
    if std::process::id() != 1 {
        return None;
    }
    // SAFETY: there is one thread, so the fork is a whole copy. Each structure is filled before it is read.
    unsafe {
        let (mut awaited, mut before, mut info) = (MaybeUninit::uninit(), MaybeUninit::uninit(), MaybeUninit::zeroed());
        libc::sigemptyset(awaited.as_mut_ptr());
        for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGCHLD] {
            libc::sigaddset(awaited.as_mut_ptr(), signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, awaited.as_ptr(), before.as_mut_ptr());
        let child = libc::fork();
        if child <= 0 {
            libc::sigprocmask(libc::SIG_SETMASK, before.as_ptr(), null_mut());
            return None;
        }
        loop {
            let signal = libc::sigwaitinfo(awaited.as_ptr(), info.as_mut_ptr());
            // A Ctrl-C comes from the kernel, which sends it to the child too.
            if [libc::SIGTERM, libc::SIGINT].contains(&signal) && info.assume_init_ref().si_code != libc::SI_KERNEL {
                libc::kill(child, signal);
            }
            let mut status = 0;
            while let ended @ 1.. = libc::waitpid(-1, &mut status, libc::WNOHANG) {
                if ended == child {
                    let code =
                        if libc::WIFEXITED(status) { libc::WEXITSTATUS(status) } else { 128 + libc::WTERMSIG(status) };
                    return Some(ExitCode::from(code as u8));
                }
            }
        }
    }
}
