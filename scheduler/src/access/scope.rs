//! The jobs and connections that a token reaches.

use std::sync::Arc;

use tideload_common::definition::JobFile;
use tideload_proto::{Role, Token};
use tonic::{Request, Status};

use crate::job::JobState;

#[derive(Clone)]
pub struct Caller(pub Arc<Token>);

impl Caller {
    pub fn of<T>(request: Request<T>) -> Result<(Self, T), Status> {
        let (_, mut extensions, message) = request.into_parts();
        Ok((extensions.remove().ok_or_else(|| Status::internal("a call has not been checked"))?, message))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn role(&self) -> Role {
        self.0.role()
    }

    pub fn operates(&self) -> bool {
        matches!(self.role(), Role::Operator | Role::Admin)
    }

    pub fn is_limited(&self) -> bool {
        self.role() == Role::Invoker || !self.0.connections.is_empty()
    }

    pub fn denied(&self, what: impl std::fmt::Display) -> Status {
        Status::permission_denied(format!(
            "the {} token `{}` may not {what}",
            self.role().in_words(),
            self.name()
        ))
    }

    pub fn reach_connection(&self, name: &str) -> Result<(), Status> {
        let own = &self.0.connections;
        if own.is_empty() || own.iter().any(|own| own == name) {
            Ok(())
        } else {
            Err(self.denied(format!("use the connection `{name}`")))
        }
    }

    fn reach<'a>(&self, job: &str, mut connections: impl Iterator<Item = &'a str>) -> Result<(), Status> {
        if self.role() == Role::Invoker && !self.0.jobs.iter().any(|own| own == job) {
            return Err(self.denied(format!("use the job `{}`", job.escape_debug())));
        }
        connections.try_for_each(|name| self.reach_connection(name))
    }

    pub fn reach_job(&self, job: &JobState) -> Result<(), Status> {
        self.reach(&job.name, job.uses.iter().filter_map(|name| name.strip_prefix("connection ")))
    }

    /// A file with one job, and just what that uses.
    pub fn reach_excerpt(&self, file: &JobFile) -> Result<(), Status> {
        self.reach(
            file.jobs.first().map_or("", |(name, _)| name),
            file.connections.keys().map(String::as_str),
        )
    }
}
