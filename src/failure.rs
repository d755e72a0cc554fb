//! How a command fails: 1 if the run or the request did, 2 for a wrong call or an invalid definition.

use std::fmt::Display;
use std::process::ExitCode;

use tideload_common::definition::Invalid;
use tonic::{Code, Status};

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct Failure {
    status: u8,
    /// `None` if it has been told already.
    message: Option<String>,
}

impl Failure {
    pub const TOLD: Self = Self { status: 1, message: None };

    pub fn failed(message: impl Display) -> Self {
        Self { status: 1, message: Some(message.to_string()) }
    }

    pub fn explained(message: &str, help: Option<&str>) -> Self {
        Self::failed(
            help.filter(|help| !help.is_empty())
                .map_or(message.to_owned(), |help| format!("{message}\n  help: {help}")),
        )
    }

    pub fn wrong_call(message: impl Display) -> Self {
        Self { status: 2, message: Some(message.to_string()) }
    }

    /// Tells it as a line of the log.
    pub fn logged(mut self) -> Self {
        self.message.take().iter().for_each(|message| tracing::error!("{message}"));
        self
    }

    pub fn report(self) -> ExitCode {
        self.message.iter().for_each(|message| crate::output::tell(format!("error: {message}")));
        ExitCode::from(self.status)
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        match status.code() {
            Code::InvalidArgument => Self::wrong_call(status.message()),
            Code::Unauthenticated => Self::failed(format!(
                "{}\n  help: set TIDELOAD_TOKEN; an admin makes one with `tideload tokens create`",
                status.message()
            )),
            _ => Self::failed(status.message()),
        }
    }
}

impl From<Invalid> for Failure {
    fn from(invalid: Invalid) -> Self {
        Self::wrong_call(invalid)
    }
}

impl From<tideload_scheduler::Error> for Failure {
    fn from(error: tideload_scheduler::Error) -> Self {
        Self::failed(error)
    }
}

impl From<tideload_engine::Error> for Failure {
    fn from(error: tideload_engine::Error) -> Self {
        Self::explained(&error.message, error.help.as_deref())
    }
}
