//! Finds the Python interpreter that runs the shards and the benchmark.

use std::path::Path;
use std::process::Command;
use std::{fs, io};

use shardline_router::types::Problem;

const SCRIPT: &str = "shardline-shard";

/// The interpreter that we were installed into is on the first line of the script installed beside us. It is
/// read here, not by the kernel, which would split a path with spaces.
pub fn python() -> Result<Command, Problem> {
    let script = std::env::current_exe().map_err(|error| broken_installation(&error))?.with_file_name(SCRIPT);
    let text = fs::read_to_string(&script).map_err(|error| broken_installation(&error))?;
    let interpreter = text.lines().next().and_then(|line| line.strip_prefix("#!")).map(Path::new);
    let mut command = match interpreter.filter(|path| path.is_absolute() && path.is_file()) {
        Some(interpreter) => {
            let mut command = Command::new(interpreter);
            command.arg(script);
            command
        }
        None => Command::new(script),
    };
    command.env("PYTHONSAFEPATH", "1");
    // An empty entry, which `PYTHONPATH=$PYTHONPATH:x` leaves, would put the working directory on the path.
    if let Some(paths) = std::env::var_os("PYTHONPATH") {
        let named = std::env::split_paths(&paths).filter(|path| !path.as_os_str().is_empty());
        command.env("PYTHONPATH", std::env::join_paths(named).unwrap_or_default());
    }
    Ok(command)
}

pub fn broken_installation(error: &io::Error) -> Problem {
    if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::EAGAIN | libc::ENOMEM)) {
        let remedy = "Raise the limit on open files, processes or memory that this names";
        return Problem::new(format!("Cannot start a process for {SCRIPT}: {error}"), remedy);
    }
    Problem::new(
        format!("Cannot run {SCRIPT}, which belongs beside this command: {error}"),
        "Install Shardline with pip",
    )
}
