//! `tideload tokens` and `tideload audit`.

use tideload_common::definition::INVOKED;
use tideload_proto::{
    AuditEntry, Client, CreateTokenRequest, ListAuditRequest, ListTokensRequest, Role, Token, TokenName,
};

use super::remote::{all_pages, call};
use crate::cli::Tokens;
use crate::failure::Result;
use crate::output::{self, Output, table, when};

pub async fn tokens(client: &Client, command: Tokens, output: Output) -> Result {
    match command {
        Tokens::Create { name, role, job, import, connection, expires } => {
            let request = CreateTokenRequest {
                name,
                role: Role::from_str_name(&format!("ROLE_{}", role.to_uppercase()))
                    .unwrap_or_default()
                    .into(),
                jobs: job.into_iter().chain(import.iter().map(|name| format!("{INVOKED}{name}"))).collect(),
                connections: connection,
                life_seconds: expires.unwrap_or_default().as_secs(),
            };
            output.show(&call!(client.create_token(request))?, |token| token.secret.clone());
        }
        Tokens::List => {
            output.show(&all_pages!(client.list_tokens(ListTokensRequest::default()).tokens), |reply| {
                let row = |token: &Token| {
                    let [created, expires, revoked] =
                        [token.created_at, token.expires_at, token.revoked_at].map(when);
                    [
                        token.name.clone(),
                        token.role().in_words(),
                        token.jobs.join(", "),
                        token.connections.join(", "),
                        created,
                        expires,
                        revoked,
                    ]
                };
                table(
                    ["TOKEN", "ROLE", "JOBS", "CONNECTIONS", "CREATED", "EXPIRES", "REVOKED"],
                    reply.tokens.iter().map(row),
                )
            })
        }
        Tokens::Revoke { name } => output.show(&call!(client.revoke_token(TokenName { name }))?, |token| {
            format!("{} is revoked", token.name)
        }),
    }
    Ok(())
}

pub async fn audit(client: &Client, request: ListAuditRequest, output: Output) -> Result {
    let reply = call!(client.list_audit(request))?;
    let row = |entry: &AuditEntry| [when(entry.time), entry.by.clone(), entry.change.clone()];
    output.show(&reply, |reply| table(["TIME", "TOKEN", "CHANGE"], reply.entries.iter().map(row)));
    if !output.json && !reply.next_page_token.is_empty() {
        output::tell(format!("There are more: add --page-token {}", reply.next_page_token));
    }
    Ok(())
}
