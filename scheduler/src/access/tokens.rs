//! From a secret to its token. The store has only hashes, of secrets too long to be guessed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use chrono::Utc;
use sha2::{Digest, Sha256};
use tideload_proto::{Role, Token};
use tonic::Status;

use crate::Shared;

/// The name of the token that the scheduler was started with.
pub const FIRST: &str = "first admin";
/// So this long after it has been revoked at one scheduler, no other takes a token.
const MEMORY: Duration = Duration::from_secs(1);
pub const SESSION_LIFE: Duration = Duration::from_secs(12 * 3600);

pub fn hash(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

pub fn new_secret() -> String {
    format!("tl_{}", hex::encode(rand::random::<[u8; 32]>()))
}

pub struct Tokens {
    first: (String, Arc<Token>),
    /// By hash.
    recent: Mutex<HashMap<String, (Instant, Arc<Token>)>>,
}

impl Tokens {
    pub fn new(first: &str) -> Self {
        let token = Token { name: FIRST.to_owned(), role: Role::Admin.into(), ..Token::default() };
        Self { first: (hash(first), token.into()), recent: Mutex::default() }
    }

    fn recent(&self) -> MutexGuard<'_, HashMap<String, (Instant, Arc<Token>)>> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn forget(&self) {
        self.recent().clear();
    }

    pub fn first(&self) -> Arc<Token> {
        self.first.1.clone()
    }

    /// `secret` is a token's or a session's.
    pub async fn find(&self, shared: &Shared, secret: &str) -> Result<Arc<Token>, Status> {
        // Comparing hashes says nothing of how much of a guess is right.
        let hash = hash(secret);
        if hash == self.first.0 {
            return Ok(self.first());
        }
        let known = self
            .recent()
            .get(&hash)
            .filter(|(since, _)| since.elapsed() < MEMORY)
            .map(|(_, token)| token.clone());
        let token = match known {
            Some(token) => token,
            None => {
                let (asked, token) = (Instant::now(), self.read(shared, &hash).await?);
                let mut recent = self.recent();
                recent.retain(|_, (since, _)| since.elapsed() < MEMORY);
                recent.insert(hash, (asked, token.clone()));
                token
            }
        };
        match tideload_proto::time(token.expires_at) {
            _ if token.revoked_at.is_some() => {
                Err(Status::unauthenticated(format!("the token `{}` has been revoked", token.name)))
            }
            Some(end) if end <= Utc::now() => {
                Err(Status::unauthenticated(format!("the token `{}` has expired", token.name)))
            }
            _ => Ok(token),
        }
    }

    async fn read(&self, shared: &Shared, hash: &str) -> Result<Arc<Token>, Status> {
        let mut db = shared.store.connect().await?;
        let session = db
            .query("select token from sessions where hash = $1 and expires_at > now()", [hash.into()])
            .await?;
        let hash = session.first().map_or(Ok(hash), |row| row.text(0))?;
        if hash == self.first.0 {
            return Ok(self.first());
        }
        let token = db.bodies::<Token>("select body from tokens where hash = $1", [hash.into()]).await?.pop();
        token.map(Arc::new).ok_or_else(|| Status::unauthenticated("the scheduler does not know this token"))
    }

    /// Gives the secret of a new session, for a token that has been checked.
    pub async fn open_session(&self, shared: &Shared, token: &str) -> Result<String, Status> {
        let (secret, life) = (new_secret(), SESSION_LIFE.as_micros() as i64);
        let sql = "insert into sessions values ($1, $2, now() + $3)";
        shared
            .store
            .connect()
            .await?
            .query(sql, [hash(&secret).into(), hash(token).into(), life.into()])
            .await?;
        Ok(secret)
    }

    pub async fn end_session(&self, shared: &Shared, secret: &str) -> Result<(), Status> {
        shared
            .store
            .connect()
            .await?
            .query("delete from sessions where hash = $1", [hash(secret).into()])
            .await?;
        self.forget();
        Ok(())
    }
}
