//! What asks for a shutdown: SIGTERM, SIGINT, and for an embedded server the end of its standard input.

use shardline_router::types::Problem;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;

pub struct Signals {
    signals: [Signal; 2],
    /// Closed at the end of the input, after which it counts as any number of signals.
    input: Option<watch::Receiver<()>>,
}

impl Signals {
    pub fn listen(to_input: bool) -> Result<Self, Problem> {
        let listen =
            |kind| signal(kind).map_err(|e| Problem::new(format!("Cannot handle signals: {e}"), "Check the sandbox"));
        let input = to_input.then(|| {
            let (open, input) = watch::channel(());
            std::thread::spawn(move || {
                let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
                drop(open);
            });
            input
        });
        Ok(Self { signals: [listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?], input })
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.signals;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            Some(_) = async { Some(self.input.as_mut()?.changed().await) } => {}
        }
    }
}
