//! Puts the engine's results into the API's words, and delivers them: one at once, many together.

use tideload_common::definition::TablePair;
use tideload_engine::{Attempt, Error, ErrorKind, Outcome, Reject};
use tideload_proto::{self as proto, AttemptReport, Lease, LogLine, ReportRequest};
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

use crate::{Worker, persist};

const MOST_AT_ONCE: usize = 100;
const MAX_MESSAGE_BYTES: usize = 4000;

type Pending = (AttemptReport, oneshot::Sender<bool>);

pub struct Reporter(mpsc::UnboundedSender<Pending>);

impl Reporter {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Pending>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    /// Waits until a scheduler has the report. Says whether the task has succeeded by it.
    pub async fn report(&self, report: AttemptReport) -> bool {
        let (sender, has_succeeded) = oneshot::channel();
        self.0.send((report, sender)).is_ok() && has_succeeded.await == Ok(true)
    }
}

/// Returns only if the scheduler refuses the worker.
pub async fn deliver(worker: &Worker, mut pending: mpsc::UnboundedReceiver<Pending>) -> Status {
    let mut batch = Vec::new();
    loop {
        pending.recv_many(&mut batch, MOST_AT_ONCE).await;
        let (reports, callers): (Vec<_>, Vec<_>) = batch.drain(..).unzip();
        let request = &ReportRequest { reports };
        let reply = match persist(|| {
            worker.client.dispatch(|mut client| async move { client.report(request.clone()).await })
        })
        .await
        {
            Ok(reply) => reply,
            Err(refusal) => return refusal,
        };
        for (report, caller) in request.reports.iter().zip(callers) {
            let _ = caller.send(report.lease.as_ref().is_some_and(|lease| reply.succeeded.contains(lease)));
        }
    }
}

pub fn log(attempt: &Attempt) -> Vec<LogLine> {
    attempt
        .log()
        .into_iter()
        .map(|(time, message)| LogLine { time: Some(time.into()), step: String::new(), message })
        .collect()
}

pub fn of(lease: Lease, result: Result<Option<Outcome>, Error>, attempt: &Attempt) -> AttemptReport {
    let (outcome, error) = match result {
        Ok(found) => (found.map(outcome), None),
        Err(failure) => (None, Some(error(&failure))),
    };
    AttemptReport { lease: Some(lease), outcome, error, in_doubt: attempt.in_doubt(), log: log(attempt) }
}

fn outcome(outcome: Outcome) -> proto::Outcome {
    let pair =
        |pair: TablePair| proto::TablePair { schema: pair.schema, table: pair.table, target: pair.target };
    let tideload_engine::Counts {
        read,
        written,
        unchanged,
        superseded,
        unmatched,
        filtered,
        rejected,
        removed,
    } = outcome.counts;
    proto::Outcome {
        counts: Some(proto::Counts {
            read,
            written,
            unchanged,
            superseded,
            unmatched,
            filtered,
            rejected,
            removed,
        }),
        target: outcome.target,
        notes: outcome.notes,
        rejects: outcome.rejects.into_iter().map(reject).collect(),
        has_more_rejects: outcome.has_more,
        parts: outcome.parts,
        staged: outcome.staged,
        tables: outcome.tables.into_iter().map(self::outcome).collect(),
        groups: outcome
            .groups
            .into_iter()
            .map(|group| proto::TableGroup { tables: group.into_iter().map(pair).collect() })
            .collect(),
        watermark: outcome.watermark.map(|watermark| proto::WatermarkValue {
            column: watermark.column,
            value: watermark.value,
            bound: watermark.bound,
            rule: watermark.rule,
            request_id: watermark.request.map(|id| id.to_string()).unwrap_or_default(),
        }),
        row_json: outcome.row.map(|row| serde_json::Value::from(row).to_string()).unwrap_or_default(),
    }
}

fn reject(reject: Reject) -> proto::Reject {
    let Reject {
        id, step, target, state, rejected_at, place, column, reason, record, record_url, turn, ..
    } = reject;
    let [column, record_url] = [column, record_url].map(Option::unwrap_or_default);
    proto::Reject { id, step, target, state, rejected_at, place, column, reason, record, record_url, turn }
}

fn error(error: &Error) -> proto::Error {
    let kind = match error.kind {
        ErrorKind::Definition => proto::ErrorKind::Definition,
        ErrorKind::BadRow => proto::ErrorKind::BadRow,
        ErrorKind::Refused => proto::ErrorKind::Refused,
        ErrorKind::Unavailable => proto::ErrorKind::Unavailable,
        ErrorKind::WatermarkRefused => proto::ErrorKind::WatermarkRefused,
        ErrorKind::Stopped => proto::ErrorKind::Stopped,
        ErrorKind::Internal => proto::ErrorKind::Internal,
    };
    // A database quotes the offending value whole, however long.
    let cut = |text: &str| text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned();
    proto::Error {
        kind: kind.into(),
        message: cut(&error.message),
        help: cut(error.help.as_deref().unwrap_or_default()),
        target: error.target.clone().unwrap_or_default(),
    }
}
