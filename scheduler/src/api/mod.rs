//! The gRPC services. A change goes to the sequencer as a command; a read goes to the store. A call
//! that gets here has a role that may make it.

mod dispatch;
mod lists;
mod log;
mod overview;
mod reach;
mod view;
mod watch;

use std::path::Path;
use std::sync::Arc;

use futures::stream::BoxStream;
use tideload_common::definition::{JobFile, Passwords, to_yaml};
use tideload_common::telemetry;
use tideload_proto::scheduler_server::Scheduler;
use tideload_proto::*;
use tonic::{Request, Response, Status};
pub use watch::Watchers;

use crate::Shared;
use crate::access::Caller;
use crate::sequencer::{Command, Committed};
use crate::turn::{Apply, Backfill, By, Cancel, ChangeJob, JobChange, Preview, Retry, Revoke};

type Reply<T> = Result<Response<T>, Status>;

pub fn no_run(id: i64) -> Status {
    Status::not_found(format!("there is no run {id}"))
}

pub fn no_job(name: &str) -> Status {
    Status::not_found(match name.strip_prefix(tideload_common::definition::INVOKED) {
        Some(name) => format!(
            "there is no import `{}` of one table to invoke; apply the file that has it",
            name.escape_debug()
        ),
        None => format!(
            "there is no job `{}`; `tideload jobs list` shows those that have been applied",
            name.escape_debug()
        ),
    })
}

#[derive(Clone)]
pub struct Api(pub Arc<Shared>);

impl Api {
    async fn call<C: Command>(
        &self,
        caller: Caller,
        trace: String,
        command: C,
    ) -> Result<(C::Reply, Committed), Status> {
        self.0.sequencer.call(By { caller, trace, command }).await
    }

    async fn command<T, C: Command>(
        &self,
        request: Request<T>,
        command: impl FnOnce(T) -> C,
    ) -> Result<C::Reply, Status> {
        let (caller, message) = Caller::of(request)?;
        Ok(self.call(caller, String::new(), command(message)).await?.0)
    }

    async fn change_run(&self, request: Request<impl Command<Reply = i64>>) -> Reply<Run> {
        let (trace, (caller, command)) = (trace_of(&request), Caller::of(request)?);
        let (id, runs) = self.call(caller, trace, command).await?;
        Ok(Response::new(view::run(runs.get(&id).ok_or_else(|| no_run(id))?, true)))
    }

    async fn change_job(&self, request: Request<JobName>, change: JobChange) -> Reply<Job> {
        self.command(request, |job| ChangeJob(job.name, change)).await.map(view::job).map(Response::new)
    }

    /// The id, if the caller reaches that run.
    async fn run_id(&self, request: &Request<RunId>) -> Result<i64, Status> {
        let caller =
            request.extensions().get().ok_or_else(|| Status::internal("a call has not been checked"))?;
        reach::run(&self.0, caller, request.get_ref().id).await
    }

    /// Unless it is `whole`, a file may use the connections and imports that are stored. They are given with it.
    async fn parse(
        &self,
        text: String,
        name: String,
        folder: String,
        is_whole: bool,
    ) -> Result<(JobFile, JobFile), Status> {
        let stored = if is_whole {
            JobFile::default()
        } else {
            self.0.store.connect().await?.shared_definitions().await?
        };
        let parse = move || {
            JobFile::parse_beside(&stored, &text, Path::new(&name), Path::new(&folder), Passwords::Refused)
                .map(|file| (file, stored))
        };
        let parsed =
            tokio::task::spawn_blocking(parse).await.map_err(|error| Status::internal(error.to_string()))?;
        parsed.map_err(|invalid| Status::invalid_argument(invalid.to_string()))
    }
}

/// This call's span, or if none is recorded, its caller's.
fn trace_of<T>(request: &Request<T>) -> String {
    let given = || request.metadata().get("traceparent")?.to_str().ok().map(str::to_owned);
    Some(telemetry::current_trace()).filter(|trace| !trace.is_empty()).or_else(given).unwrap_or_default()
}

#[tonic::async_trait]
impl Scheduler for Api {
    async fn apply(&self, request: Request<ApplyRequest>) -> Reply<ApplyResponse> {
        let (caller, ApplyRequest { text, file_name, folder, prune, dry_run }) = Caller::of(request)?;
        let (file, _) = self.parse(text, file_name, folder, prune).await?;
        Ok(Response::new(ApplyResponse {
            changes: self.call(caller, String::new(), Apply { file, prune, dry_run }).await?.0,
        }))
    }

    async fn list_jobs(&self, request: Request<ListJobsRequest>) -> Reply<ListJobsResponse> {
        lists::jobs(&self.0, Caller::of(request)?).await.map(Response::new)
    }

    async fn get_job(&self, request: Request<GetJobRequest>) -> Reply<Job> {
        let (caller, GetJobRequest { name, version }) = Caller::of(request)?;
        let mut db = self.0.store.connect().await?;
        let job = db
            .jobs(vec![name.replace('\0', " ")])
            .await?
            .pop()
            .filter(|job| !job.is_deleted || version > 0)
            .ok_or_else(|| no_job(&name))?;
        let version = if version > 0 { version } else { job.version };
        let definition = db.definitions(&[(name, version)]).await?.pop();
        let definition = definition
            .ok_or_else(|| Status::not_found(format!("`{}` has versions 1 to {}", job.name, job.version)))?;
        caller.reach_excerpt(&definition.file)?;
        Ok(Response::new(Job {
            version,
            definition: to_yaml(&definition.file.without_secrets()),
            ..view::job(job)
        }))
    }

    async fn pause_job(&self, request: Request<JobName>) -> Reply<Job> {
        self.change_job(request, JobChange::Pause).await
    }

    async fn resume_job(&self, request: Request<JobName>) -> Reply<Job> {
        self.change_job(request, JobChange::Resume).await
    }

    async fn delete_job(&self, request: Request<JobName>) -> Reply<Job> {
        self.change_job(request, JobChange::Delete).await
    }

    async fn submit_run(&self, request: Request<SubmitRunRequest>) -> Reply<Run> {
        self.change_run(request).await
    }

    async fn backfill(&self, request: Request<BackfillRequest>) -> Reply<BackfillResponse> {
        let ((caller, request), mut made) = (Caller::of(request)?, Vec::new());
        loop {
            let backfill = Backfill { request: request.clone(), made: made.len() };
            let ((ids, has_more), runs) = self.call(caller.clone(), String::new(), backfill).await?;
            made.extend(ids.iter().filter_map(|id| runs.get(id)).map(|run| view::run(run, false)));
            if !has_more {
                return Ok(Response::new(BackfillResponse { runs: made }));
            }
        }
    }

    async fn get_run(&self, request: Request<RunId>) -> Reply<Run> {
        let run = watch::read(&self.0, self.run_id(&request).await?).await?;
        view::explained(&self.0, &run).await.map(Response::new)
    }

    async fn get_log(&self, request: Request<RunId>) -> Reply<Log> {
        Ok(Response::new(Log {
            lines: log::lines(&watch::read(&self.0, self.run_id(&request).await?).await?),
        }))
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Reply<ListRunsResponse> {
        lists::runs(&self.0, Caller::of(request)?).await.map(Response::new)
    }

    type WatchRunStream = BoxStream<'static, Result<Run, Status>>;

    async fn watch_run(&self, request: Request<RunId>) -> Reply<Self::WatchRunStream> {
        watch::views(self.0.clone(), self.run_id(&request).await?).await.map(Response::new)
    }

    type WatchLogsStream = BoxStream<'static, Result<LogLine, Status>>;

    async fn watch_logs(&self, request: Request<RunId>) -> Reply<Self::WatchLogsStream> {
        watch::logs(self.0.clone(), self.run_id(&request).await?).await.map(Response::new)
    }

    async fn cancel_run(&self, request: Request<RunId>) -> Reply<Run> {
        let id = self.run_id(&request).await?;
        self.change_run(request.map(|_| Cancel(id))).await
    }

    async fn retry_run(&self, request: Request<RunId>) -> Reply<Run> {
        let id = self.run_id(&request).await?;
        self.change_run(request.map(|_| Retry(id))).await
    }

    async fn get_overview(&self, request: Request<GetOverviewRequest>) -> Reply<Overview> {
        overview::overview(&self.0, &Caller::of(request)?.0).await.map(Response::new)
    }

    async fn list_watermarks(
        &self,
        request: Request<ListWatermarksRequest>,
    ) -> Reply<ListWatermarksResponse> {
        lists::watermarks(&self.0, Caller::of(request)?).await.map(Response::new)
    }

    async fn set_watermark(&self, request: Request<SetWatermarkRequest>) -> Reply<Watermark> {
        self.command(request, |command| command).await.map(view::watermark).map(Response::new)
    }

    async fn see_to_rejects(&self, request: Request<RejectsRequest>) -> Reply<Run> {
        self.change_run(request).await
    }

    async fn list_connections(
        &self,
        request: Request<ListConnectionsRequest>,
    ) -> Reply<ListConnectionsResponse> {
        lists::connections(&self.0, Caller::of(request)?).await.map(Response::new)
    }

    async fn test_connection(&self, request: Request<TestConnectionRequest>) -> Reply<Run> {
        self.change_run(request).await
    }

    async fn discover(&self, request: Request<DiscoverRequest>) -> Reply<Run> {
        self.change_run(request).await
    }

    async fn preview(&self, request: Request<PreviewRequest>) -> Reply<Run> {
        let (file, stored) =
            self.parse(request.get_ref().text.clone(), "the job".to_owned(), String::new(), false).await?;
        if let Some((name, _)) =
            file.connections.iter().find(|(name, own)| stored.connections.get(*name) != Some(own))
        {
            return Err(Status::invalid_argument(format!(
                "a preview uses connections as they are stored; apply `{name}` first"
            )));
        }
        let first = file.jobs.first().map(|(name, job)| file.excerpt(name, job)).unwrap_or_default();
        self.change_run(request.map(|_| Preview(first))).await
    }

    async fn list_imports(&self, request: Request<ListImportsRequest>) -> Reply<ListImportsResponse> {
        lists::imports(&self.0, Caller::of(request)?).await.map(Response::new)
    }

    async fn list_workers(&self, request: Request<ListWorkersRequest>) -> Reply<ListWorkersResponse> {
        lists::workers(&self.0, request.into_inner()).await.map(Response::new)
    }

    async fn list_locks(&self, request: Request<ListLocksRequest>) -> Reply<ListLocksResponse> {
        lists::locks(&self.0, Caller::of(request)?).await.map(Response::new)
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<Token> {
        self.command(request, |command| command).await.map(Response::new)
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Reply<ListTokensResponse> {
        lists::tokens(&self.0, request.into_inner()).await.map(Response::new)
    }

    async fn revoke_token(&self, request: Request<TokenName>) -> Reply<Token> {
        let token = self.command(request, |token| Revoke(token.name)).await?;
        self.0.tokens.forget();
        Ok(Response::new(token))
    }

    async fn list_audit(&self, request: Request<ListAuditRequest>) -> Reply<ListAuditResponse> {
        lists::audit(&self.0, request.into_inner()).await.map(Response::new)
    }
}
