//! The commands and their flags.

mod rejects;
mod settings;
mod tokens;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
pub use rejects::{Rejects, Whose};
pub use settings::{Access, Broker, DEFAULT_DATA_DIR, DEFAULT_SLOTS, Remote, Scheduling, Working};
use tideload_common::definition::DEFAULT_POOL;
pub use tokens::Tokens;

/// Recurring data loads that neither skip nor double a row.
#[derive(Parser)]
#[command(
    name = "tideload",
    version,
    after_help = "Exit status: 0 done, 1 the run or request failed, 2 a wrong call or an invalid definition."
)]
pub struct Cli {
    /// Print the API's own messages, as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// How to write the log
    #[arg(long, env = "TIDELOAD_LOG_FORMAT", global = true, default_value = "text", value_name = "FORMAT", value_parser = ["text", "json"])]
    pub log_format: String,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Load a file, a table or a query into a table
    Load(Load),
    /// Run a file's jobs, or one of them, once
    Run {
        file: PathBuf,
        job: Option<String>,
        #[command(flatten)]
        params: Params,
        /// The records for `from: input`: a JSON file, or - for standard input
        #[arg(long, value_name = "FILE")]
        input: Option<PathBuf>,
        /// Replace each incremental target, and set its watermark anew
        #[arg(long)]
        full_refresh: bool,
    },
    /// Validate a job file
    Check { file: PathBuf },
    /// Show a job's first rows, their types and its SQL, and change nothing
    Preview {
        file: PathBuf,
        job: String,
        /// [default: every step]
        step: Option<String>,
        #[command(flatten)]
        params: Params,
        /// The records for `from: input`: a JSON file, or - for standard input
        #[arg(long, value_name = "FILE")]
        input: Option<PathBuf>,
        #[arg(long, default_value_t = 10, value_name = "N")]
        rows: u16,
    },
    /// Show a database's tables, with their columns, keys and likely watermarks
    Discover {
        /// postgres://..., mysql://..., odbc:..., or a SQLite or Access file
        source: String,
        /// Such as 'sales.*', and exclusions such as '!*_tmp' [default: every table]
        patterns: Vec<String>,
        /// Print a job file that loads these tables
        #[arg(long)]
        emit_job: bool,
        /// That job's destination
        #[arg(long, value_name = "DEST", default_value = "warehouse.db", requires = "emit_job")]
        to: String,
    },
    /// Print the next times of a cron expression
    Schedule {
        cron: String,
        #[arg(long, default_value = "UTC", value_name = "TZ")]
        timezone: String,
        /// RFC 3339, or a date or a time in the time zone [default: now]
        #[arg(long, value_name = "TIME")]
        after: Option<String>,
        #[arg(long, default_value_t = 5, value_name = "N")]
        count: usize,
    },
    /// Be a scheduler, a worker and the console on one machine, with SQLite as the store
    Serve {
        /// A job file to apply at the start
        file: Option<PathBuf>,
        #[command(flatten)]
        access: Access,
        #[command(flatten)]
        scheduling: Scheduling,
        #[command(flatten)]
        working: Working,
    },
    /// Be one of a cluster's schedulers
    Scheduler {
        /// The store: postgres://USER:PASSWORD@HOST/DATABASE
        #[arg(long, env = "TIDELOAD_DATABASE_URL", hide_env_values = true, value_name = "URL")]
        database_url: String,
        #[command(flatten)]
        broker: Broker,
        /// The first admin's token
        #[arg(long, env = "TIDELOAD_TOKEN", hide_env_values = true)]
        token: String,
        #[command(flatten)]
        scheduling: Scheduling,
    },
    /// Be one of a cluster's workers
    Worker {
        #[command(flatten)]
        remote: Remote,
        #[command(flatten)]
        broker: Broker,
        /// Take the tasks of the jobs that name this pool
        #[arg(long, env = "TIDELOAD_POOL", default_value = DEFAULT_POOL, value_name = "NAME")]
        pool: String,
        /// Where to answer /metrics and /healthz, with no token [default: nowhere]
        #[arg(long, env = "TIDELOAD_METRICS_LISTEN", value_name = "ADDRESS", value_parser = settings::address)]
        metrics_listen: Option<std::net::SocketAddr>,
        #[command(flatten)]
        working: Working,
    },
    /// Store a job file in the scheduler
    Apply {
        file: PathBuf,
        /// Delete the stored jobs, imports and connections that the file does not have
        #[arg(long)]
        prune: bool,
        /// Show the difference, and store nothing
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        remote: Remote,
    },
    /// Start a run, and print its id
    Submit {
        job: String,
        #[command(flatten)]
        params: Params,
        /// A second submission with the same key gives the first one's run
        #[arg(long, value_name = "K")]
        idempotency_key: Option<String>,
        /// The records for `from: input`: a JSON file, or - for standard input
        #[arg(long, value_name = "FILE")]
        input: Option<PathBuf>,
        /// Replace each incremental target, and set its watermark anew
        #[arg(long)]
        full_refresh: bool,
        /// Follow the run to its end, and fail if it does
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        remote: Remote,
    },
    /// Start a run for each of a job's cron times in a range, and print their ids
    Backfill {
        job: String,
        /// RFC 3339, or a date or a time in the job's time zone
        #[arg(long, value_name = "TIME")]
        from: String,
        /// The same, and inclusive. A date means the end of that day
        #[arg(long, value_name = "TIME")]
        to: String,
        #[command(flatten)]
        params: Params,
        #[command(flatten)]
        remote: Remote,
    },
    /// List, show, pause, resume and delete jobs
    Jobs {
        #[command(subcommand)]
        command: Option<Jobs>,
        #[command(flatten)]
        remote: Remote,
    },
    /// List, show, follow, cancel and retry runs
    Runs {
        #[command(subcommand)]
        command: Option<Runs>,
        #[command(flatten)]
        remote: Remote,
    },
    /// List, set and reset watermarks
    Watermarks {
        #[command(subcommand)]
        command: Option<Watermarks>,
        #[command(flatten)]
        remote: Remote,
    },
    /// List, retry and resolve the rows that a job has rejected
    Rejects {
        #[command(subcommand)]
        command: Rejects,
        /// Take the job from this job file, and need no scheduler
        #[arg(long, global = true)]
        file: Option<PathBuf>,
        #[command(flatten)]
        remote: Remote,
    },
    /// List the stored connections, and have a worker try them
    Connections {
        #[command(subcommand)]
        command: Option<Connections>,
        #[command(flatten)]
        remote: Remote,
    },
    /// List the workers that are alive
    Workers {
        #[command(flatten)]
        remote: Remote,
    },
    /// Show who holds each concurrency ID and limited connection, and who waits
    Locks {
        #[command(flatten)]
        remote: Remote,
    },
    /// Create, list and revoke tokens
    Tokens {
        #[command(subcommand)]
        command: Option<Tokens>,
        #[command(flatten)]
        remote: Remote,
    },
    /// Show who changed what, newest first
    Audit {
        #[arg(long, default_value_t = 50, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
        limit: u32,
        /// Go on where an earlier list ended
        #[arg(long, value_name = "TOKEN")]
        page_token: Option<String>,
        #[command(flatten)]
        remote: Remote,
    },
    /// Print the script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Print the JSON Schema of a job file, for editors
    Schema,
    /// Write the man pages into a folder
    #[command(hide = true)]
    Man { folder: PathBuf },
}

impl Command {
    /// `None` unless it runs until it is told to stop.
    pub fn role(&self) -> Option<&'static str> {
        match self {
            Self::Serve { .. } => Some("serve"),
            Self::Scheduler { .. } => Some("scheduler"),
            Self::Worker { .. } => Some("worker"),
            _ => None,
        }
    }
}

#[derive(Args)]
pub struct Load {
    /// A path, a pattern in quotes, postgres://..., mysql://..., odbc:..., or a SQLite or Access file
    pub source: String,
    /// A database, a file, or a folder for a CSV file of each table
    pub dest: String,
    /// The source's table or view, or a pattern such as 'sales.*'. Give it again for more, or for '!exclusions'
    #[arg(long, value_name = "T", conflicts_with = "query")]
    pub table: Vec<String>,
    /// A query to read instead of a table, or one over the files
    #[arg(long, value_name = "SQL")]
    pub query: Option<String>,
    /// Only the rows that meet this condition
    #[arg(long = "where", value_name = "SQL")]
    pub filter: Option<String>,
    /// The target [default: the source's table or file name]
    #[arg(long, value_name = "T")]
    pub to_table: Option<String>,
    /// [default: upsert where a key is known, else append where that is safe]
    #[arg(long, value_name = "M", value_parser = ["append", "upsert", "update", "delete", "replace"], ignore_case = true)]
    pub mode: Option<String>,
    /// The columns that identify a row [default: a primary key]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub key: Vec<String>,
    /// Load only what is new by this column
    #[arg(long, value_name = "COLUMN")]
    pub incremental: Option<String>,
    /// Replace the incremental target, and set its watermark anew
    #[arg(long)]
    pub full_refresh: bool,
    /// Any key of a job file's step, such as from.encoding=latin1 or exclude=[ssn]
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    pub set: Vec<(String, String)>,
}

#[derive(Subcommand)]
pub enum Jobs {
    List,
    /// Print a job with all that it uses, as a job file
    Show {
        job: String,
        /// [default: the current one]
        #[arg(long, value_name = "N")]
        version: Option<i64>,
    },
    /// Stop its schedule. Submissions still run
    Pause {
        job: String,
    },
    /// Go on at its next cron time. Nothing is replayed
    Resume {
        job: String,
    },
    /// Remove it. Its runs stay
    Delete {
        job: String,
    },
}

#[derive(Subcommand)]
pub enum Runs {
    /// Newest first
    List(RunsList),
    /// Its tasks, their attempts, and what they wait for
    Show { run: i64 },
    /// Follow it to its end, and fail if it does
    Watch { run: i64 },
    /// Print its log, until it has ended
    Logs { run: i64 },
    /// Stop it, and the statements that it has under way
    Cancel {
        #[arg(required_unless_present = "job")]
        run: Option<i64>,
        /// Instead of one run, all of this job's that have not ended
        #[arg(long, conflicts_with_all = ["run", "wait"])]
        job: Option<String>,
        /// Wait until it has ended
        #[arg(long)]
        wait: bool,
    },
    /// Repeat the tasks that did not succeed
    Retry {
        run: i64,
        /// Follow the run to its end, and fail if it does
        #[arg(long)]
        wait: bool,
    },
}

#[derive(Args, Default)]
pub struct RunsList {
    #[arg(long)]
    pub job: Option<String>,
    #[arg(long, value_parser = ["waiting", "running", "succeeded", "failed", "cancelled", "timed-out", "skipped", "unknown"])]
    pub state: Option<String>,
    /// At most 1000 [default: 20]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub limit: Option<u32>,
    /// Go on where an earlier list ended
    #[arg(long, value_name = "TOKEN")]
    pub page_token: Option<String>,
}

#[derive(Subcommand)]
pub enum Watermarks {
    List {
        job: Option<String>,
    },
    /// Have the step's next run read from VALUE on
    #[command(allow_missing_positional = true)]
    Set {
        job: String,
        /// May be left out where the job has one incremental step
        step: Option<String>,
        /// A number, or a date or a time in ISO 8601
        #[arg(allow_negative_numbers = true)]
        value: String,
        #[command(flatten)]
        scope: Scope,
    },
    /// Have the step's next run read from the beginning
    Reset {
        job: String,
        /// May be left out where the job has one incremental step
        step: Option<String>,
        #[command(flatten)]
        scope: Scope,
    },
}

#[derive(Subcommand)]
pub enum Connections {
    List,
    /// Have a worker open one, or all that are active
    Test {
        name: Option<String>,
        #[arg(long, default_value = DEFAULT_POOL, value_name = "NAME")]
        pool: String,
    },
}

#[derive(Args)]
pub struct Scope {
    /// In a step that has many
    #[arg(long, value_name = "T")]
    pub table: Option<String>,
    #[command(flatten)]
    pub params: Params,
}

#[derive(Args)]
pub struct Params {
    /// A value for {{params.K}}
    #[arg(long = "param", value_name = "K=V", value_parser = pair)]
    pub pairs: Vec<(String, String)>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("it has no `=`")
}
