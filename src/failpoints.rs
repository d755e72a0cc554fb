//! Lets tests crash or freeze the process at a named place. Only `cargo test` compiles the places in.

use std::process::{Command, abort, id};
use std::sync::Once;

/// `CRASH_AT` and `FREEZE_AT` each name a place. `FAILPOINTS` is as the `fail` crate documents it.
pub fn arm() {
    if !fail::has_failpoints() {
        return;
    }
    std::mem::forget(fail::FailScenario::setup());
    if let Ok(place) = std::env::var("CRASH_AT") {
        let _ = fail::cfg_callback(place, || abort());
    }
    if let Ok(place) = std::env::var("FREEZE_AT") {
        let once = Once::new();
        let _ = fail::cfg_callback(place, move || once.call_once(freeze));
    }
}

fn freeze() {
    let _ = Command::new("kill").args(["-STOP", &id().to_string()]).status();
    // The signal may go to another thread first, and this one must not run on meanwhile.
    std::thread::sleep(std::time::Duration::from_millis(500));
}
