//! Waits that double, with jitter so that those who failed together do not return together.

use std::fmt::Display;
use std::time::Duration;

/// The wait after `failures` earlier waits: `first` doubled each time up to `most`, plus up to a quarter.
pub fn delay(first: Duration, most: Duration, failures: u32) -> Duration {
    let base = first.saturating_mul(2u32.saturating_pow(failures)).min(most);
    base.mul_f64(rand::random_range(1.0..1.25))
}

/// Paces the attempts to reach a server that is down, and logs the first failure and every tenth.
#[derive(Debug, Default)]
pub struct Reconnect {
    failures: u32,
}

impl Reconnect {
    pub async fn wait(&mut self, problem: impl Display) {
        if self.failures.is_multiple_of(10) {
            tracing::warn!("{problem}; trying again");
        }
        let wait = delay(Duration::from_millis(50), Duration::from_secs(1), self.failures);
        self.failures += 1;
        tokio::time::sleep(wait).await;
    }
}
