//! PostgreSQL, as a source and a destination, through binary COPY.

mod binary;
mod catalog;
mod connect;
mod dialect;
mod direct;
mod error;
mod link;
mod numeric;
mod reader;
mod scan;
mod session;
mod statement;
mod writer;

pub use catalog::{FOREIGN_KEYS, TABLES};
pub use dialect::{Postgres, wire_type};
pub use error::kind_of;
pub use link::{Pool, SETTINGS};
pub use reader::{Reader, compare};
pub use session::PostgresSession;

pub const SYSTEM: &str = "postgres";
