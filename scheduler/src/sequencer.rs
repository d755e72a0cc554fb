//! Group commit. Every change is a command; the commands that have gathered while one turn was
//! under way make the next. So a lone command is stored at once, many share one transaction, and
//! each is answered only after the commit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

use crate::Shared;
use crate::run::{Run, RunId};
use crate::store::{Db, StoreError};
use crate::turn::{Needs, Turn};

const MOST_PER_TURN: usize = 256;

/// A turn that takes longer has lost its connection.
const PATIENCE: Duration = Duration::from_secs(60);

pub enum Fault {
    /// The command is refused, and has changed nothing.
    Refused(Status),
    /// The turn is lost.
    Store(StoreError),
}

impl From<Status> for Fault {
    fn from(status: Status) -> Self {
        Self::Refused(status)
    }
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl From<StoreError> for Status {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Damaged(_) => Self::internal(error.to_string()),
            _ => Self::unavailable(format!("the scheduler cannot use its database: {error}")),
        }
    }
}

#[async_trait]
pub trait Command: Send + 'static {
    type Reply: Send;

    /// Reads the store directly, and so must not share a turn.
    const IS_SOLITARY: bool = false;

    /// Names what it will read, so that all commands' reads go as one batch.
    fn needs(&self, _needs: &mut Needs) {}

    async fn apply(self, turn: &mut Turn<'_>) -> Result<Self::Reply, Fault>;
}

/// The runs that a turn touched, as it committed them.
pub type Committed = Arc<BTreeMap<RunId, Run>>;

/// A command with its caller, and with its types out of sight.
#[async_trait]
pub trait Call: Send {
    fn is_solitary(&self) -> bool;
    fn needs(&self, needs: &mut Needs);
    async fn apply(&mut self, turn: &mut Turn<'_>) -> Result<(), StoreError>;
    fn answer(self: Box<Self>, committed: Result<Committed, Status>);
}

struct Waiting<C: Command> {
    command: Option<C>,
    reply: Result<C::Reply, Status>,
    caller: oneshot::Sender<Result<(C::Reply, Committed), Status>>,
}

#[async_trait]
impl<C: Command> Call for Waiting<C> {
    fn is_solitary(&self) -> bool {
        C::IS_SOLITARY
    }

    fn needs(&self, needs: &mut Needs) {
        self.command.iter().for_each(|command| command.needs(needs));
    }

    async fn apply(&mut self, turn: &mut Turn<'_>) -> Result<(), StoreError> {
        // A caller that has gone may have taken its request elsewhere. A late claim in its name
        // would hold tasks that nobody runs.
        let Some(command) = self.command.take().filter(|_| !self.caller.is_closed()) else { return Ok(()) };
        self.reply = match command.apply(turn).await {
            Ok(reply) => Ok(reply),
            Err(Fault::Refused(status)) => Err(status),
            Err(Fault::Store(error)) => return Err(error),
        };
        Ok(())
    }

    fn answer(self: Box<Self>, committed: Result<Committed, Status>) {
        let Self { caller, reply, .. } = *self;
        let _ = caller.send(committed.and_then(|runs| Ok((reply?, runs))));
    }
}

pub fn channel() -> (Sequencer, mpsc::Receiver<Box<dyn Call>>) {
    let (sender, receiver) = mpsc::channel(4 * MOST_PER_TURN);
    (Sequencer(sender), receiver)
}

pub struct Sequencer(mpsc::Sender<Box<dyn Call>>);

impl Sequencer {
    pub async fn call<C: Command>(&self, command: C) -> Result<(C::Reply, Committed), Status> {
        let stopping = || Status::unavailable("the scheduler is stopping");
        let (caller, answer) = oneshot::channel();
        self.0
            .send(Box::new(Waiting { command: Some(command), reply: Err(Status::ok("")), caller }))
            .await
            .map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())?
    }
}

/// Fails only if a later release has taken the store over.
pub async fn run(shared: &Shared, mut calls: mpsc::Receiver<Box<dyn Call>>) -> Result<(), StoreError> {
    let (mut waiting, mut held) = (Vec::new(), None);
    loop {
        if waiting.is_empty() {
            // Giving a connection back costs a round trip, so it is kept unless readers need it.
            held.take_if(|_| shared.store.has_one_connection());
            if calls.recv_many(&mut waiting, MOST_PER_TURN).await == 0 {
                return Ok(());
            }
        }
        let count = waiting.iter().position(|call| call.is_solitary()).unwrap_or(waiting.len()).max(1);
        let mut batch: Vec<_> = waiting.drain(..count).collect();
        let outcome = tokio::time::timeout(PATIENCE, turn(shared, &mut held, &mut batch)).await;
        let outcome = outcome.unwrap_or(Err(StoreError::Unavailable("it does not answer")));
        if let Err(error) = &outcome
            && let Some(db) = held.take()
        {
            tracing::warn!("{}: {error}", shared.store.name);
            db.abandon().await;
        }
        if let Err(newer @ StoreError::Newer(_)) = outcome {
            return Err(newer);
        }
        let outcome = outcome.map_err(Status::from);
        batch.into_iter().for_each(|call| call.answer(outcome.clone()));
    }
}

async fn turn(
    shared: &Shared,
    held: &mut Option<Db>,
    batch: &mut [Box<dyn Call>],
) -> Result<Committed, StoreError> {
    let mut begun = None;
    if let Some(db) = held {
        // The server may have closed it since the last turn.
        begun = db.begin_turn().await.ok();
    }
    let (db, (now, last_run)) = match (held, begun) {
        (Some(db), Some(begun)) => (db, begun),
        (held, _) => {
            if let Some(db) = held.take() {
                db.abandon().await;
            }
            let db = held.insert(shared.store.connect().await?);
            let begun = db.begin_turn().await?;
            (db, begun)
        }
    };
    let mut turn = Turn::new(shared, db, now, last_run);
    let mut needs = Needs::default();
    batch.iter().for_each(|call| call.needs(&mut needs));
    turn.load(needs).await?;
    for call in batch {
        call.apply(&mut turn).await?;
    }
    fail::fail_point!("turn");
    turn.commit().await
}
