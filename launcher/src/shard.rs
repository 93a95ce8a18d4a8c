//! The shard's process: starting it so that it cannot outlive us, relaying its log, and learning why it ended.

use std::fs;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use serde::Deserialize;
use shardline_router::shard::{Client, connect};
use shardline_router::{Problem, StartError};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::{debug, error, info, warn};

use crate::flags::Flags;
use crate::socket_folder::SocketFolder;

const SCRIPT: &str = "shardline-shard";
/// For a shard whose connection has broken to exit, and for its last words to arrive.
const GRACE: Duration = Duration::from_secs(3);

/// A line of `shardline/report.py`.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Report {
    Log { level: String, message: String },
    Failure { cause: String, remedy: String, traceback: Option<String> },
}

pub struct Shard {
    child: Child,
    /// Ends with the failure that the shard reported, if any.
    reports: JoinHandle<Option<Problem>>,
    oom_kills: Option<u64>,
    folder: SocketFolder,
}

impl Shard {
    pub fn spawn(flags: &Flags) -> Result<Self, Problem> {
        let folder = SocketFolder::new(flags.shard_uds_path.as_deref())?;
        let mut command = python_command()?;
        command.arg("--socket").arg(folder.socket()).args(flags.shard_arguments());
        // In a group of its own, a Ctrl-C reaches only the launcher, which lets open requests finish.
        command.stdin(Stdio::null()).stdout(Stdio::piped()).process_group(0).kill_on_drop(true);
        command.env("PYTHONSAFEPATH", "1").env_remove("API_KEY");
        // An empty entry, which `PYTHONPATH=$PYTHONPATH:x` leaves, would put the working directory on the path.
        if let Some(paths) = std::env::var_os("PYTHONPATH") {
            let named = std::env::split_paths(&paths).filter(|path| !path.as_os_str().is_empty());
            command.env("PYTHONPATH", std::env::join_paths(named).unwrap_or_default());
        }
        for (name, _) in std::env::vars_os().filter(|(name, value)| value.is_empty() && is_hub_variable(name)) {
            command.env_remove(name);
        }
        die_with_us(&mut command);

        let oom_kills = count_oom_kills();
        let mut child = command.spawn().map_err(|error| broken_installation(&error))?;
        let reports = tokio::spawn(relay(child.stdout.take()));
        Ok(Self { child, reports, oom_kills, folder })
    }

    /// Connects and runs `work`, unless the shard ends first.
    pub async fn guard<T>(&mut self, work: impl AsyncFnOnce(Client) -> Result<T, StartError>) -> Result<T, StartError> {
        let socket = self.folder.socket();
        tokio::select! {
            result = async { work(connect(socket).await).await } => result,
            _ = self.child.wait() => Err(StartError::ShardLost("it exited".into())),
        }
    }

    /// Ends the shard, and gives what to tell the user.
    pub async fn explain(self, error: StartError) -> Vec<Problem> {
        match error {
            StartError::Problems(problems) => {
                self.stop().await;
                problems
            }
            StartError::ShardLost(symptom) => vec![self.post_mortem(&symptom).await],
        }
    }

    /// It holds nothing worth saving.
    pub async fn stop(mut self) {
        let _ = self.child.kill().await;
    }

    /// Why the shard was lost. `symptom` is what the router saw, in case the shard itself gives no cause.
    async fn post_mortem(mut self, symptom: &str) -> Problem {
        let Ok(Ok(status)) = timeout(GRACE, self.child.wait()).await else {
            self.stop().await;
            return Problem::new(format!("The connection to the shard broke: {symptom}"), "Please report this");
        };
        match timeout(GRACE, &mut self.reports).await {
            Ok(Ok(Some(problem))) => problem,
            _ => explain_exit(status, count_oom_kills() > self.oom_kills),
        }
    }
}

/// huggingface_hub takes an empty `HF_HOME` for the working directory.
fn is_hub_variable(name: &std::ffi::OsStr) -> bool {
    name.to_str().is_some_and(|name| name.starts_with("HF_") || name.starts_with("HUGGING"))
}

/// The interpreter that we were installed into is on the first line of the script installed beside us. It is
/// read here, not by the kernel, which would split a path with spaces.
fn python_command() -> Result<Command, Problem> {
    let script = std::env::current_exe().map_err(|error| broken_installation(&error))?.with_file_name(SCRIPT);
    let text = fs::read_to_string(&script).map_err(|error| broken_installation(&error))?;
    let interpreter = text.lines().next().and_then(|line| line.strip_prefix("#!")).map(Path::new);
    Ok(match interpreter.filter(|path| path.is_absolute() && path.is_file()) {
        Some(interpreter) => {
            let mut command = Command::new(interpreter);
            command.arg(script);
            command
        }
        None => Command::new(script),
    })
}

fn broken_installation(error: &io::Error) -> Problem {
    Problem::new(
        format!("Cannot run {SCRIPT}, which belongs beside this command: {error}"),
        "Install Shardline with pip",
    )
}

fn die_with_us(command: &mut Command) {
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

async fn relay(pipe: Option<ChildStdout>) -> Option<Problem> {
    let mut lines = BufReader::new(pipe?).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        match serde_json::from_slice(&line) {
            Ok(Report::Log { level, message }) => match level.as_str() {
                "WARNING" => warn!("{message}"),
                "INFO" => info!("{message}"),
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

/// The kernel counts its out-of-memory kills, in any cgroup, here.
fn count_oom_kills() -> Option<u64> {
    fs::read_to_string("/proc/vmstat").ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

fn explain_exit(status: ExitStatus, oom_kill_seen: bool) -> Problem {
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
