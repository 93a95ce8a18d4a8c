//! SIGTERM and SIGINT, which both ask for a shutdown.

use shardline_router::Problem;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals([Signal; 2]);

impl Signals {
    pub fn listen() -> Result<Self, Problem> {
        let listen =
            |kind| signal(kind).map_err(|e| Problem::new(format!("Cannot handle signals: {e}"), "Check the sandbox"));
        Ok(Self([listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
