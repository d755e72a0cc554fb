//! End-to-end tests: the real binary, against servers that the tests start.

mod api;
mod calendars;
mod concurrency;
mod csv;
mod definitions;
mod exactly_once;
mod failover;
mod faults;
mod flows;
mod scheduler;
mod serve;
mod support;
mod types;
mod watermarks;
mod writing;
