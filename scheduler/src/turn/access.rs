//! Tokens, and the audit trail.

use std::time::Duration;

use async_trait::async_trait;
use tideload_common::definition::is_name;
use tideload_proto::{AuditEntry, CreateTokenRequest, Role, Token};
use tonic::Status;

use super::{Needs, Turn};
use crate::access::{Caller, tokens};
use crate::sequencer::{Command, Fault};

const LONGEST_LIFE: u64 = 100 * 366 * 86_400;
const MOST_NAMES: usize = 1000;

/// A command in a caller's name.
pub struct By<C> {
    pub caller: Caller,
    /// The trace that its runs continue.
    pub trace: String,
    pub command: C,
}

#[async_trait]
impl<C: Command> Command for By<C> {
    type Reply = C::Reply;
    const IS_SOLITARY: bool = C::IS_SOLITARY;

    fn needs(&self, needs: &mut Needs) {
        self.command.needs(needs);
    }

    async fn apply(self, turn: &mut Turn<'_>) -> Result<C::Reply, Fault> {
        (turn.caller, turn.trace) = (Some(self.caller), self.trace);
        let reply = self.command.apply(turn).await;
        (turn.caller, turn.trace) = (None, String::new());
        reply
    }
}

impl Turn<'_> {
    /// Has `check` judge the caller. What the scheduler does by itself has none.
    pub(super) fn permit(&self, check: impl FnOnce(&Caller) -> Result<(), Status>) -> Result<(), Status> {
        self.caller.as_ref().map_or(Ok(()), check)
    }

    /// Commits with the change itself.
    pub(super) fn audit(&mut self, change: String) -> Result<(), Fault> {
        let by = self.caller.as_ref().map_or(tokens::FIRST, Caller::name).to_owned();
        Ok(self.writes.audit(self.now, &AuditEntry { time: self.now.stamp(), by, change })?)
    }
}

fn objection(request: &CreateTokenRequest) -> Option<String> {
    let CreateTokenRequest { name, jobs, connections, life_seconds, .. } = request;
    let jobs = jobs.iter().map(|job| job.strip_prefix("import:").unwrap_or(job));
    let mut names = jobs.clone().chain(connections.iter().chain([name]).map(String::as_str));
    Some(match request.role() {
        _ if let Some(name) = names.find(|name| !is_name(name)) => format!("{name:?} is not a valid name"),
        _ if jobs.len() + connections.len() > MOST_NAMES => {
            format!("a token names at most {MOST_NAMES} jobs and connections")
        }
        _ if *life_seconds > LONGEST_LIFE => "a token lasts at most 100 years".to_owned(),
        Role::Unspecified => "a token needs a role".to_owned(),
        role if (role == Role::Invoker) == (jobs.len() == 0) => {
            "an invoker needs the names of its jobs, and no other role takes them".to_owned()
        }
        Role::Admin if !connections.is_empty() => {
            "an admin could lift its own limit; make it an operator".to_owned()
        }
        Role::Worker if !connections.is_empty() => {
            "a worker reaches the connections whose secrets it has; give it a pool of its own".to_owned()
        }
        _ => return None,
    })
}

#[async_trait]
impl Command for CreateTokenRequest {
    type Reply = Token;
    const IS_SOLITARY: bool = true;

    async fn apply(self, turn: &mut Turn<'_>) -> Result<Token, Fault> {
        objection(&self).map_or(Ok(()), |objection| Err(Status::invalid_argument(objection)))?;
        let Self { name, role, jobs, connections, life_seconds } = self;
        let expires_at = (turn.now + Duration::from_secs(life_seconds)).stamp().filter(|_| life_seconds > 0);
        let token = Token {
            name,
            role,
            jobs,
            connections,
            created_at: turn.now.stamp(),
            expires_at,
            ..Token::default()
        };
        // The trail goes by names, so none is given twice.
        if !turn
            .db
            .query("select 1 from tokens where name = $1", [token.name.as_str().into()])
            .await?
            .is_empty()
        {
            return Err(Status::already_exists(format!(
                "a token has had the name `{}`; choose another",
                token.name
            ))
            .into());
        }
        let secret = tokens::new_secret();
        turn.writes.token(&tokens::hash(&secret), &token)?;
        turn.audit(format!("created the {} token {}", token.role().in_words(), token.name))?;
        Ok(Token { secret, ..token })
    }
}

pub struct Revoke(pub String);

#[async_trait]
impl Command for Revoke {
    type Reply = Token;
    const IS_SOLITARY: bool = true;

    async fn apply(self, turn: &mut Turn<'_>) -> Result<Token, Fault> {
        let name = self.0.escape_debug().to_string();
        let row = turn
            .db
            .query("select hash, body from tokens where name = $1", [name.as_str().into()])
            .await?
            .pop();
        let row = row.ok_or_else(|| {
            Status::not_found(format!(
                "there is no token `{name}`; the first admin's is changed in TIDELOAD_TOKEN"
            ))
        })?;
        let mut token: Token = row.body(1)?;
        if token.revoked_at.is_none() {
            token.revoked_at = turn.now.stamp();
            turn.writes.token(row.text(0)?, &token)?;
            turn.audit(format!("revoked the token {name}"))?;
        }
        Ok(token)
    }
}
