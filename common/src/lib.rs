//! What the scheduler and the workers must agree on: the job definition, its templates, the
//! description of a task, and the queue between them.

pub mod backoff;
pub mod calendar;
pub mod definition;
pub mod location;
pub mod position;
pub mod queue;
pub mod spreadsheet;
pub mod suggest;
pub mod task;
pub mod telemetry;
pub mod template;
