//! SQLite, as a source and a destination. A declared type there is only a hint, so a source's
//! types are guesses until its values have been seen.

mod catalog;
mod dialect;
mod file;
mod reader;
mod session;

pub use reader::Reader;
pub use session::SqliteSession;

const SYSTEM: &str = "sqlite";
