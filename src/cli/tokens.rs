//! The flags of `tideload tokens`.

use std::time::Duration;

use clap::Subcommand;

#[derive(Subcommand)]
pub enum Tokens {
    /// Make one, and print its secret, which is not shown again
    Create {
        name: String,
        #[arg(long, value_parser = ["viewer", "operator", "worker", "invoker", "admin"])]
        role: String,
        /// A job that an invoker may start. Give it again for more
        #[arg(long, value_name = "JOB", value_delimiter = ',')]
        job: Vec<String>,
        /// A standalone import that an invoker may send records to
        #[arg(long, value_name = "NAME", value_delimiter = ',')]
        import: Vec<String>,
        /// Limit it to this connection, and the jobs that use no other. Give it again for more
        #[arg(long, value_name = "NAME", value_delimiter = ',')]
        connection: Vec<String>,
        /// How long it lasts, such as 90d [default: until it is revoked]
        #[arg(long, value_name = "DURATION", value_parser = super::settings::at_least_a_second)]
        expires: Option<Duration>,
    },
    List,
    /// End it, and the console's sessions that it has opened
    Revoke {
        name: String,
    },
}
