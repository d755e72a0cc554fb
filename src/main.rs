//! The command line: the one place that wires the crates together.

mod cli;
mod commands;
mod failpoints;
mod failure;
mod follow;
mod local;
mod output;
mod signals;

use std::process::ExitCode;

use clap::Parser;
use tideload_common::telemetry::{Telemetry, continue_trace};
use tracing::{Instrument, Span};

use self::failure::{Failure, Result};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Room for the most deeply nested SQL that is accepted. Only what is used takes memory.
const STACK_BYTES: usize = 128 << 20;

fn main() -> ExitCode {
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(run).map_err(Failure::failed);
    thread.map_or_else(Failure::report, |thread| {
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn run() -> ExitCode {
    let cli = cli::Cli::parse();
    failpoints::arm();
    execute(cli).map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

fn execute(cli: cli::Cli) -> Result {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.enable_all().thread_stack_size(STACK_BYTES).build().map_err(Failure::failed)?;
    let (role, entered) = (cli.command.role(), runtime.enter());
    let telemetry =
        Telemetry::start(role.unwrap_or("client"), role.map_or("off", |_| "info"), cli.log_format == "json")
            .map_err(|error| Failure::wrong_call(format!("the OTEL_ settings cannot be used: {error}")))?;
    let span =
        if role.is_some() { Span::none() } else { tracing::info_span!("command", otel.kind = "client") };
    let span = continue_trace(span, &std::env::var("TRACEPARENT").unwrap_or_default());
    let logs_json = role.is_some() && cli.log_format == "json";
    let result = runtime.block_on(commands::run(cli).instrument(span));
    let result = result.map_err(|failure| if logs_json { failure.logged() } else { failure });
    telemetry.finish();
    drop(entered);
    // What is still running has been given up, and may be blocked on a file.
    runtime.shutdown_background();
    result
}
