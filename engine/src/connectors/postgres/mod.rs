//! PostgreSQL, as a source and a destination, through binary COPY.

mod binary;
mod catalog;
mod connect;
mod dialect;
mod error;
mod link;
mod numeric;
mod reader;
mod scan;
mod session;
mod statement;
mod writer;

pub use link::Pool;
pub use reader::Reader;
pub use session::PostgresSession;

const SYSTEM: &str = "postgres";
