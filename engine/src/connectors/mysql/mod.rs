//! MySQL and MariaDB.

mod catalog;
mod dialect;
mod link;
mod reader;
mod session;
mod writer;

pub use reader::Reader;
pub use session::MySqlSession;

const SYSTEM: &str = "mysql";
