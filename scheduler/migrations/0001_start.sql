-- Times are microseconds since 1970. A `body` is JSON, and the columns beside it are copies of
-- what queries need from it.

create table definitions (
    name text collate "C" primary key, -- "connection NAME" or "import NAME"
    body text not null
);

create table jobs (
    name text collate "C" primary key,
    uses text, -- the names of its definitions, each between commas; NULL once the job is deleted
    due_at bigint,
    body text not null
);
create index jobs_due on jobs (due_at) where due_at is not null;

create table job_versions (
    job text collate "C",
    version bigint,
    body text not null,
    primary key (job, version)
);

create table runs (
    id bigint primary key,
    job text collate "C" not null,
    state text collate "C" not null,
    once text collate "C", -- its cron time or idempotency key
    due_at bigint,
    idle_since bigint, -- when it ended, once its notifications have too
    body text not null
);
create index runs_of_job on runs (job, id);
create index runs_in_state on runs (state, id) where state <> 'succeeded';
create unique index runs_once on runs (once) where once is not null;
create index runs_due on runs (due_at) where due_at is not null;

create table tasks (
    run bigint,
    number bigint,
    due_at bigint,
    pool text collate "C", -- only while it waits for a worker
    since bigint not null,
    body text not null,
    primary key (run, number)
);
create index tasks_due on tasks (due_at) where due_at is not null;
create index tasks_queued on tasks (pool, since) where pool is not null;

-- Who holds each gate, and who waits at it. Derived from runs and tasks, and written with them.
create table seats (
    gate text collate "C",
    waits bigint,
    since bigint,
    run bigint,
    number bigint,
    room bigint not null,
    primary key (gate, waits, since, run, number)
);

create table watermarks (
    name text collate "C" primary key, -- "JOB STEP SCOPE"
    body text not null
);

create table workers (
    name text collate "C" primary key,
    seen_at bigint not null,
    body text not null
);
