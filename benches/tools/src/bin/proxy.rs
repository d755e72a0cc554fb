//! Stands in for a network on loopback: `proxy PORT SERVER_PORT ROUND_TRIP_MILLIS BYTES_A_SECOND`.
//! Each connection is delayed, and unless the rate is 0 throttled, by itself. Ends when standard input closes.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

const PIECE_BYTES: usize = 256 << 10;
/// How many pieces may be on their way, as within a TCP window.
const WINDOW: usize = 1024;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let numbers = std::env::args().skip(1).map(|word| word.parse()).collect::<Result<Vec<u32>, _>>()?;
    let [port, server, round_trip, rate] = numbers[..] else {
        return Err("usage: proxy PORT SERVER_PORT ROUND_TRIP_MILLIS BYTES_A_SECOND".into());
    };
    spawn(|| std::process::exit(std::io::stdin().read_to_end(&mut Vec::new()).is_err().into()));
    let delay = Duration::from_millis(round_trip.into()) / 2;
    for client in TcpListener::bind((Ipv4Addr::LOCALHOST, port as u16))?.incoming() {
        let (client, server) = (client?, TcpStream::connect((Ipv4Addr::LOCALHOST, server as u16))?);
        // TCP's own handshake takes a round trip.
        let opened = Instant::now() + 2 * delay;
        forward(client.try_clone()?, server.try_clone()?, opened, delay, rate)?;
        forward(server, client, opened, delay, rate)?;
    }
    Ok(())
}

fn forward(
    mut from: TcpStream,
    mut to: TcpStream,
    opened: Instant,
    delay: Duration,
    rate: u32,
) -> std::io::Result<()> {
    to.set_nodelay(true)?;
    let (sender, pieces) = mpsc::sync_channel(WINDOW);
    spawn(move || {
        let (mut buffer, mut free_at) = (vec![0; PIECE_BYTES], opened);
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if rate > 0 {
                free_at = free_at.max(Instant::now() - Duration::from_millis(20))
                    + Duration::from_secs(count as u64) / rate;
                sleep(free_at.saturating_duration_since(Instant::now()));
            }
            if sender.send((Instant::now().max(opened) + delay, buffer[..count].to_vec())).is_err() {
                break;
            }
        }
    });
    spawn(move || {
        for (due, piece) in pieces {
            sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&piece).is_err() {
                break;
            }
        }
        to.shutdown(Shutdown::Both)
    });
    Ok(())
}
