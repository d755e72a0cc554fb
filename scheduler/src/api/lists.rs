//! Paged lists. A page's token is the key of its last row, so a page costs the same however deep it is.

use tideload_common::definition::{INVOKED, Step, to_yaml};
use tideload_proto::*;
use tonic::Status;

use super::{reach, view};
use crate::Shared;
use crate::access::Caller;
use crate::run::Gate;
use crate::store::Result;
use crate::time::Time;
use crate::watermark::WatermarkCopy;

const SHOWN_WAITERS: usize = 10;

fn page_size(asked: u32) -> i64 {
    if asked == 0 { 100 } else { asked.min(1000).into() }
}

/// Takes a page out of rows that were fetched with one to spare, and gives its token.
fn cut<T>(rows: &mut Vec<T>, size: i64, key: impl Fn(&T) -> String) -> String {
    let has_more = rows.len() as i64 > size;
    rows.truncate(size as usize);
    rows.last().filter(|_| has_more).map(key).unwrap_or_default()
}

fn text(given: &str) -> Result<&str, Status> {
    if given.contains('\0') {
        Err(Status::invalid_argument("a name cannot hold a NUL character"))
    } else {
        Ok(given)
    }
}

pub async fn jobs(
    shared: &Shared,
    (caller, request): (Caller, ListJobsRequest),
) -> Result<ListJobsResponse, Status> {
    let size = page_size(request.page_size);
    let condition = format!(
        "name > $1 and uses is not null and name not like '{INVOKED}%' and lower(name) like $3 escape '!' order by name limit $2"
    );
    let pattern = format!(
        "%{}%",
        text(&request.name_contains)?.to_lowercase().replace(['!', '%'], "!!").replace('_', "!_")
    );
    let params = [text(&request.page_token)?.into(), (size + 1).into(), pattern.into()];
    let mut jobs = shared.store.connect().await?.jobs_where(&condition, params).await?;
    let next_page_token = cut(&mut jobs, size, |job| job.name.clone());
    jobs.retain(|job| caller.reach_job(job).is_ok());
    Ok(ListJobsResponse { jobs: jobs.into_iter().map(view::job).collect(), next_page_token })
}

pub async fn runs(
    shared: &Shared,
    (caller, request): (Caller, ListRunsRequest),
) -> Result<ListRunsResponse, Status> {
    let size = page_size(request.page_size);
    let before = match request.page_token.as_str() {
        "" => i64::MAX,
        token => token
            .parse()
            .map_err(|_| Status::invalid_argument("this page token is not from a list of runs"))?,
    };
    let mut params = vec![before.into(), (size + 1).into()];
    let mut filter = match request.state() {
        RunState::Unspecified => String::new(),
        RunState::Succeeded => " and state = 'succeeded'".to_owned(),
        // The second half lets SQLite see that the partial index applies.
        state => format!(" and state = '{}' and state <> 'succeeded'", state.in_words()),
    };
    if !request.job.is_empty() {
        // A job can have any number of runs that succeeded, so for another state the state's index is the one to read.
        let is_by_state = !matches!(request.state(), RunState::Unspecified | RunState::Succeeded);
        filter.push_str(if is_by_state { " and job || '' = $3" } else { " and job = $3" });
        params.push(text(&request.job)?.into());
    }
    let sql = format!("select body from runs where id < $1{filter} order by id desc limit $2");
    let mut runs: Vec<crate::run::Run> = shared.store.connect().await?.bodies(&sql, params).await?;
    let next_page_token = cut(&mut runs, size, |run| run.id.to_string());
    reach::retain_runs(shared, &caller, &mut runs).await?;
    Ok(ListRunsResponse { runs: runs.iter().map(|run| view::run(run, false)).collect(), next_page_token })
}

pub async fn watermarks(
    shared: &Shared,
    (caller, request): (Caller, ListWatermarksRequest),
) -> Result<ListWatermarksResponse, Status> {
    let size = page_size(request.page_size);
    let (first, last) = match text(&request.job)? {
        "" => (String::new(), char::MAX.to_string()),
        job => (format!("{job} "), format!("{job}!")),
    };
    let after = first.max(text(&request.page_token)?.to_owned());
    let sql = "select body from watermarks where name > $1 and name < $2 order by name limit $3";
    let mut stored: Vec<WatermarkCopy> =
        shared.store.connect().await?.bodies(sql, [after.into(), last.into(), (size + 1).into()]).await?;
    let next_page_token = cut(&mut stored, size, WatermarkCopy::name);
    reach::retain_of_jobs(shared, &caller, &mut stored, |watermark| &watermark.job).await?;
    Ok(ListWatermarksResponse {
        next_page_token,
        watermarks: stored.into_iter().map(view::watermark).collect(),
    })
}

pub async fn connections(
    shared: &Shared,
    (caller, request): (Caller, ListConnectionsRequest),
) -> Result<ListConnectionsResponse, Status> {
    const KIND: &str = "connection ";
    let size = page_size(request.page_size);
    let sql =
        "select name, body from definitions where name > $1 and name < 'connection!' order by name limit $2";
    let rows = shared
        .store
        .connect()
        .await?
        .query(sql, [format!("{KIND}{}", text(&request.page_token)?).into(), (size + 1).into()])
        .await?;
    let mut connections = rows
        .iter()
        .map(|row| Ok(view::connection(&row.text(0)?[KIND.len()..], &row.body(1)?)))
        .collect::<Result<Vec<_>>>()?;
    let next_page_token = cut(&mut connections, size, |connection| connection.name.clone());
    connections.retain(|connection| caller.reach_connection(&connection.name).is_ok());
    Ok(ListConnectionsResponse { connections, next_page_token })
}

pub async fn imports(
    shared: &Shared,
    (caller, request): (Caller, ListImportsRequest),
) -> Result<ListImportsResponse, Status> {
    const KIND: &str = "import ";
    let (size, mut db, mut imports) =
        (page_size(request.page_size), shared.store.connect().await?, Vec::new());
    let sql =
        "select name, body from definitions where name > $1 and name < 'import!' order by name limit $2";
    let mut rows =
        db.query(sql, [format!("{KIND}{}", text(&request.page_token)?).into(), (size + 1).into()]).await?;
    let next_page_token =
        cut(&mut rows, size, |row| row.text(0).map_or("", |name| &name[KIND.len()..]).to_owned());
    let users =
        db.query("select name, uses from jobs where uses like '%,import %' order by name", []).await?;
    for row in &rows {
        let (stored, step): (_, Step) = (row.text(0)?, row.body(1)?);
        let mut import =
            Import { name: stored[KIND.len()..].to_owned(), definition: to_yaml(&step), ..Import::default() };
        for user in &users {
            match user.text(0)? {
                _ if !user.text(1)?.split(',').any(|used| used == stored) => {}
                job if job.starts_with(INVOKED) => import.invoked_as = job.to_owned(),
                job => import.jobs.extend((import.jobs.len() < 100).then(|| job.to_owned())),
            }
        }
        if step.connections().all(|name| caller.reach_connection(name).is_ok()) {
            imports.push(Import { description: step.description.unwrap_or_default(), ..import });
        }
    }
    Ok(ListImportsResponse { imports, next_page_token })
}

pub async fn tokens(shared: &Shared, request: ListTokensRequest) -> Result<ListTokensResponse, Status> {
    let (size, sql) =
        (page_size(request.page_size), "select body from tokens where name > $1 order by name limit $2");
    let mut tokens: Vec<Token> = shared
        .store
        .connect()
        .await?
        .bodies(sql, [text(&request.page_token)?.into(), (size + 1).into()])
        .await?;
    Ok(ListTokensResponse { next_page_token: cut(&mut tokens, size, |token| token.name.clone()), tokens })
}

pub async fn audit(shared: &Shared, request: ListAuditRequest) -> Result<ListAuditResponse, Status> {
    let (size, sql) = (
        page_size(request.page_size),
        "select name, body from audit where name < $1 order by name desc limit $2",
    );
    let before =
        Some(text(&request.page_token)?).filter(|token| !token.is_empty()).unwrap_or("a").replace('-', " ");
    let mut rows = shared.store.connect().await?.query(sql, [before.into(), (size + 1).into()]).await?;
    let next_page_token = cut(&mut rows, size, |row| row.text(0).unwrap_or_default().replace(' ', "-"));
    Ok(ListAuditResponse {
        entries: rows.iter().map(|row| row.body(1)).collect::<Result<_>>()?,
        next_page_token,
    })
}

pub async fn live_workers(shared: &Shared, after: &str, most: i64) -> Result<Vec<Worker>> {
    let sql =
        "select body, seen_at from workers where name > $1 and seen_at > now() - $2 order by name limit $3";
    let rows = shared
        .store
        .connect()
        .await?
        .query(sql, [after.into(), (shared.settings.lease.as_micros() as i64).into(), most.into()])
        .await?;
    rows.iter().map(|row| Ok(Worker { seen_at: Time(row.int(1)?).stamp(), ..row.body(0)? })).collect()
}

pub async fn workers(shared: &Shared, request: ListWorkersRequest) -> Result<ListWorkersResponse, Status> {
    let size = page_size(request.page_size);
    let mut workers = live_workers(shared, text(&request.page_token)?, size + 1).await?;
    Ok(ListWorkersResponse { next_page_token: cut(&mut workers, size, |worker| worker.id.clone()), workers })
}

pub async fn locks(
    shared: &Shared,
    (caller, request): (Caller, ListLocksRequest),
) -> Result<ListLocksResponse, Status> {
    let size = page_size(request.page_size);
    let mut db = shared.store.connect().await?;
    let after = Gate::LOCKS[0].max(text(&request.page_token)?);
    let sql = "select gate, count(*), cast(sum(waits) as bigint) from seats where gate > $1 and gate < $2 group by gate order by gate limit $3";
    let rows = db.query(sql, [after.into(), Gate::LOCKS[1].into(), (size + 1).into()]).await?;
    let mut gates = rows
        .iter()
        .map(|row| Ok((row.text(0)?.to_owned(), row.int(1)? - row.int(2)?, row.int(2)?)))
        .collect::<Result<Vec<_>>>()?;
    let next_page_token = cut(&mut gates, size, |(gate, ..)| gate.clone());
    let depth = gates.iter().map(|(_, holders, _)| *holders as usize).max().unwrap_or(0) + SHOWN_WAITERS;
    let lines = db.seats(gates.iter().map(|(gate, ..)| gate.clone()).collect(), depth).await?;
    let lock = |(gate, _, waiting): &(String, i64, i64)| {
        let (line, (kind, name)) = (lines.get(gate)?, Gate::lock_in_words(gate));
        let runs = |waits: bool| line.iter().filter(move |seat| seat.waits == waits).map(|seat| seat.run);
        let limit = line.iter().map(|seat| seat.room).min()?;
        Some(Lock {
            kind: kind.to_owned(),
            name: name.to_owned(),
            limit,
            holders: runs(false).collect(),
            waiters: runs(true).take(SHOWN_WAITERS).collect(),
            waiting: *waiting as u64,
        })
    };
    // A concurrency ID may be made of any job's parameters.
    let is_reached = |lock: &Lock| {
        !caller.is_limited() || (lock.kind == "connection" && caller.reach_connection(&lock.name).is_ok())
    };
    Ok(ListLocksResponse {
        locks: gates.iter().filter_map(lock).filter(is_reached).collect(),
        next_page_token,
    })
}
