create table tokens (
    name text collate "C" primary key,
    hash text collate "C" not null unique,
    body text not null
);

-- Those of the console. Each lasts only as long as the token that it was opened with.
create table sessions (
    hash text collate "C" primary key,
    token text not null, -- its hash
    expires_at bigint not null
);

create table audit (
    name text collate "C" primary key, -- starts with its time
    body text not null
);

-- These two are sums over the runs, and are written with them.
create table summaries (
    job text collate "C" primary key,
    unfinished bigint not null,
    input_bytes bigint not null, -- of those
    last_failed bigint not null, -- a run's id, or 0
    last_succeeded bigint not null,
    succeeded_at bigint not null
);

create table hours (
    hour bigint primary key, -- since 1970
    succeeded bigint not null,
    failed bigint not null,
    written bigint not null,
    rejected bigint not null
);

insert into summaries
select job,
    sum(case when state in ('waiting', 'running') then 1 else 0 end),
    0,
    max(case when state in ('failed', 'timed out', 'unknown') then id else 0 end),
    max(case when state = 'succeeded' then id else 0 end),
    max(case when state = 'succeeded' then coalesce(idle_since, 0) else 0 end)
from runs where job not like '(%' group by job;

insert into hours
select idle_since / 3600000000,
    sum(case when state = 'succeeded' then 1 else 0 end),
    sum(case when state in ('failed', 'timed out', 'unknown') then 1 else 0 end),
    0,
    0
from runs where idle_since is not null and job not like '(%' group by idle_since / 3600000000
