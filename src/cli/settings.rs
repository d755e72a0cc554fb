//! The settings that several commands share. Each is also an environment variable.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

#[derive(Args)]
#[command(next_help_heading = "Access")]
pub struct Access {
    /// The bearer token [default: the one that `serve` keeps in its data folder]
    #[arg(long, env = "TIDELOAD_TOKEN", hide_env_values = true, global = true)]
    pub token: Option<String>,
    /// The data folder of `serve`
    #[arg(long, env = "TIDELOAD_DATA_DIR", default_value = DEFAULT_DATA_DIR, value_name = "DIR", global = true)]
    pub data_dir: PathBuf,
}

#[derive(Args)]
pub struct Remote {
    /// The scheduler, or several with commas between
    #[arg(
        long,
        env = "TIDELOAD_SERVER",
        default_value = "http://127.0.0.1:7433",
        value_name = "URLS",
        global = true,
        help_heading = "Access"
    )]
    pub server: String,
    /// The certificate, in PEM, that the scheduler's is signed with [default: the system's]
    #[arg(long, env = "TIDELOAD_TLS_CA", value_name = "FILE", global = true, help_heading = "Access")]
    pub tls_ca: Option<PathBuf>,
    /// Send the token beyond loopback although it travels unencrypted
    #[arg(long, env = "TIDELOAD_PLAINTEXT", global = true, help_heading = "Access")]
    pub plaintext: bool,
    #[command(flatten)]
    pub access: Access,
}

#[derive(Args)]
#[command(next_help_heading = "Options")]
pub struct Broker {
    /// RabbitMQ: amqp://USER:PASSWORD@HOST, or several nodes with commas between
    #[arg(long, env = "TIDELOAD_AMQP_URL", hide_env_values = true, value_name = "URLS")]
    pub amqp_url: String,
}

#[derive(Args)]
#[command(next_help_heading = "Scheduler")]
pub struct Scheduling {
    /// The one port for gRPC and HTTP
    #[arg(long, env = "TIDELOAD_LISTEN", default_value = "127.0.0.1:7433", value_name = "ADDRESS", value_parser = address)]
    pub listen: SocketAddr,
    /// Its certificate and the chain, in PEM
    #[arg(long, env = "TIDELOAD_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, env = "TIDELOAD_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Listen beyond loopback although the token travels unencrypted
    #[arg(long, env = "TIDELOAD_PLAINTEXT")]
    pub plaintext: bool,
    /// How long a silent worker keeps its tasks
    #[arg(long, env = "TIDELOAD_LEASE", default_value = "15s", value_name = "DURATION", value_parser = at_least_a_second)]
    pub lease: Duration,
    /// How long a run and its log are kept after it has ended
    #[arg(long, env = "TIDELOAD_RETENTION", default_value = "30d", value_name = "DURATION", value_parser = at_least_a_second)]
    pub retention: Duration,
    /// How many of one job's runs may be unfinished
    #[arg(long, env = "TIDELOAD_MAX_BACKLOG", default_value_t = 250_000, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_backlog: u32,
}

#[derive(Args)]
#[command(next_help_heading = "Worker")]
pub struct Working {
    /// How many tasks at once
    #[arg(long, env = "TIDELOAD_SLOTS", default_value_t = DEFAULT_SLOTS, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub slots: u16,
    /// After SIGTERM, how long tasks may go on before they are handed back
    #[arg(long, env = "TIDELOAD_DRAIN", default_value = "20s", value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub drain: Duration,
}

pub const DEFAULT_DATA_DIR: &str = ".tideload";
pub const DEFAULT_SLOTS: u16 = 8;

pub fn address(text: &str) -> Result<SocketAddr, &'static str> {
    std::net::ToSocketAddrs::to_socket_addrs(text)
        .ok()
        .and_then(|mut all| all.next())
        .ok_or("write HOST:PORT")
}

pub fn at_least_a_second(text: &str) -> Result<Duration, &'static str> {
    let range = Duration::from_secs(1)..Duration::from_secs(100 * 366 * 86_400);
    humantime::parse_duration(text)
        .ok()
        .filter(|duration| range.contains(duration))
        .ok_or("write a duration from 1s to 100years")
}
