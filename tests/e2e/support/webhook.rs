//! An HTTP server that keeps the bodies posted to it, and answers to a script.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

pub struct Webhook {
    pub url: String,
    bodies: Receiver<serde_json::Value>,
}

impl Webhook {
    /// Answers with `statuses` in turn, and then with 200.
    pub fn start(statuses: &'static [u16]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/hooks/secret-path", listener.local_addr().unwrap());
        let (sender, bodies) = channel();
        std::thread::spawn(move || {
            for (stream, status) in listener.incoming().zip(statuses.iter().chain(std::iter::repeat(&200))) {
                let mut reader = BufReader::new(stream.unwrap());
                let head: Vec<String> =
                    reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
                let length =
                    head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap();
                let body = serde_json::from_reader(reader.by_ref().take(length)).unwrap();
                write!(
                    reader.get_mut(),
                    "HTTP/1.1 {status} X\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
                )
                .unwrap();
                if sender.send(body).is_err() {
                    return;
                }
            }
        });
        Self { url, bodies }
    }

    pub fn next(&self) -> serde_json::Value {
        self.bodies.recv_timeout(Duration::from_secs(120)).expect("nothing was posted")
    }
}
