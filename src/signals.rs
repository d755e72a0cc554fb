//! SIGINT and SIGTERM.

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::failure::{Failure, Result};

pub struct Signals([Signal; 2]);

impl Signals {
    /// From now on neither ends the process by itself.
    pub fn catch() -> Result<Self> {
        let catch = |kind| signal(kind).map_err(Failure::failed);
        Ok(Self([catch(SignalKind::interrupt())?, catch(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
