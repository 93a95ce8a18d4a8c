//! A shard's process: starting it so that it cannot outlive us, relaying its log, and learning why it ended.

use std::fs;
use std::io::{IsTerminal, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use serde::Deserialize;
use shardline_router::types::Problem;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdout};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::{debug, error, info, warn};

use super::monitor::{Exit, Monitor};
use crate::cli::Flags;
use crate::system::log;
use crate::system::python::{broken_installation, python};

/// For the failure report of a shard that has exited to arrive.
const REPORT_TIMEOUT: Duration = Duration::from_secs(2);
/// How a rank exits when it only finds that the others are gone.
const EXIT_PEERS_LOST: i32 = 75;

/// A line of `shardline/report.py`.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Report {
    Log { level: String, message: String },
    Failure { cause: String, remedy: String, traceback: Option<String> },
}

pub struct ShardProcess {
    child: Child,
    /// Only where there are several.
    rank: Option<u32>,
    /// Ends with the failure that the shard reported, if any.
    reports: JoinHandle<Option<Problem>>,
    /// Ends when all that the shard printed is in the log.
    output: JoinHandle<Option<()>>,
    oom_kills: Option<u64>,
}

impl ShardProcess {
    pub fn spawn(flags: &Flags, socket: &Path, rank: Option<u32>) -> Result<Self, Problem> {
        let mut command = python()?;
        command.arg("--socket").arg(socket).args(flags.shard_arguments());
        // In a group of its own, a Ctrl-C reaches only the launcher, which lets open requests finish.
        command.stdin(Stdio::null()).stdout(Stdio::piped()).process_group(0);
        command.env_remove("API_KEY").env_remove("API_KEYS").env_remove("VLLM_API_KEY");
        for (name, _) in std::env::vars_os().filter(|(name, value)| value.is_empty() && is_hub_variable(name)) {
            command.env_remove(name);
        }
        // Progress bars need a terminal itself. Any other reader of the log could stall the shard.
        if !std::io::stderr().is_terminal() {
            command.stderr(Stdio::piped());
        }
        kill_on_parent_death(&mut command);

        let (oom_kills, mut command) = (count_oom_kills(), tokio::process::Command::from(command));
        let mut child = command.kill_on_drop(true).spawn().map_err(|error| broken_installation(&error))?;
        let reports = tokio::spawn(relay(child.stdout.take(), rank.unwrap_or(0) == 0));
        let output = tokio::spawn(relay_output(child.stderr.take()));
        Ok(Self { child, rank, reports, output, oom_kills })
    }

    /// Reports the shard's end, or brings it about. Whatever it has started goes with it.
    pub async fn watch(mut self, mut monitor: Monitor) {
        let group = self.child.id();
        let status = tokio::select! {
            status = self.child.wait() => status.ok(),
            _ = monitor.shutdown_requested() => None,
        };
        // SAFETY: this only sends a signal, and a group's id is not reused while it has a member.
        group.map(|group| unsafe { libc::killpg(group as i32, libc::SIGKILL) });
        let Some(status) = status else { return drop(self.child.wait().await) };
        let _ = timeout(REPORT_TIMEOUT, self.output).await;
        let mut problem = match timeout(REPORT_TIMEOUT, self.reports).await {
            Ok(Ok(Some(problem))) => problem,
            _ => explain_exit(status, count_oom_kills() > self.oom_kills),
        };
        self.rank.inspect(|rank| problem.cause += &format!(" (rank {rank})"));
        let _ = monitor.exits.send(Exit { problem, is_root_cause: status.code() != Some(EXIT_PEERS_LOST) });
    }
}

/// huggingface_hub takes an empty `HF_HOME` for the working directory.
fn is_hub_variable(name: &std::ffi::OsStr) -> bool {
    name.to_str().is_some_and(|name| name.starts_with("HF_") || name.starts_with("HUGGING"))
}

fn kill_on_parent_death(command: &mut Command) {
    let launcher = std::process::id();
    // SAFETY: between fork and exec the closure makes only async-signal-safe calls, and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            // A background group that draws a progress bar on the terminal must not be stopped for it.
            libc::signal(libc::SIGTTOU, libc::SIG_IGN);
            // If the launcher died before `prctl`, no signal will come.
            if libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) != 0 || libc::getppid() as u32 != launcher {
                libc::_exit(1);
            }
            Ok(())
        });
    }
}

/// The ranks have the same things to say, so below a warning only the `first` is logged.
async fn relay(pipe: Option<ChildStdout>, first: bool) -> Option<Problem> {
    let mut lines = BufReader::new(pipe?).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        match serde_json::from_slice(&line) {
            Ok(Report::Log { level, message }) => match level.as_str() {
                "WARNING" => warn!("{message}"),
                "INFO" if first => info!("{message}"),
                _ => debug!("{message}"),
            },
            Ok(Report::Failure { cause, remedy, traceback }) => {
                traceback.inspect(|traceback| error!("{}", traceback.trim_end()));
                return Some(Problem { cause, remedy });
            }
            Err(_) => info!("{}", String::from_utf8_lossy(&line)),
        }
    }
    None
}

/// What libraries print, as it comes: a progress bar ends no line.
async fn relay_output(pipe: Option<ChildStderr>) -> Option<()> {
    let mut output = BufReader::new(pipe?);
    while let written @ 1.. = log::Writer.write(output.fill_buf().await.ok().filter(|bytes| !bytes.is_empty())?).ok()? {
        output.consume(written);
    }
    None
}

/// The kernel counts its out-of-memory kills, in any cgroup, here.
fn count_oom_kills() -> Option<u64> {
    fs::read_to_string("/proc/vmstat").ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

fn explain_exit(status: ExitStatus, oom_kill_seen: bool) -> Problem {
    if status.code() == Some(EXIT_PEERS_LOST) {
        return Problem::new("The shards lost their connection to each other", "Check the network between them");
    }
    let Some(signal) = status.signal() else {
        return Problem::new(format!("The shard ended by itself ({status})"), "Its own last lines are above");
    };
    if signal == libc::SIGKILL && oom_kill_seen {
        return Problem::new(
            "The shard was killed by the kernel's OOM killer: the machine or the container ran out of memory",
            "Give it more, or lower --max-batch-total-tokens",
        );
    }
    let remedy = match signal {
        libc::SIGBUS => "Check that the weight files are whole and were not changed while they were read",
        libc::SIGSEGV | libc::SIGILL | libc::SIGABRT | libc::SIGFPE => {
            "Native code crashed; try --disable-custom-kernels, and please report this"
        }
        _ => "Find what sent it, such as a supervisor or a memory watchdog, and start again",
    };
    Problem::new(format!("The shard was killed by {status}"), remedy)
}
