//! An HTTP server that answers as a test says, and keeps what it was asked.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub method: String,
    /// Decoded, like the query.
    pub path: String,
    pub query: BTreeMap<String, String>,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

pub struct Response {
    status: u16,
    headers: String,
    body: Vec<u8>,
    is_endless: bool,
}

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

pub fn decoded(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
}

pub fn form(text: &str) -> BTreeMap<String, String> {
    url::form_urlencoded::parse(text.as_bytes()).into_owned().collect()
}

impl Request {
    /// Empty if it has none.
    pub fn param(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    /// As text.
    pub fn whole(&self) -> String {
        format!("{} {:?} {:?} {}", self.path, self.query, self.headers, String::from_utf8_lossy(&self.body))
    }

    fn read(stream: &TcpStream) -> Option<Self> {
        let mut reader = BufReader::new(stream);
        let head: Vec<String> =
            reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let (method, target) = head.first()?.rsplit_once(' ')?.0.split_once(' ')?;
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let headers = head[1..]
            .iter()
            .filter_map(|line| line.split_once(": "))
            .map(|(name, value)| (name.to_lowercase(), value.to_owned()))
            .collect();
        let mut request = Self {
            method: method.to_owned(),
            path: decoded(path),
            query: form(query),
            headers,
            body: Vec::new(),
        };
        reader
            .take(request.header("content-length").parse().unwrap_or(0))
            .read_to_end(&mut request.body)
            .ok()?;
        Some(request)
    }
}

impl Response {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: String::new(), body: body.into(), is_endless: false }
    }

    pub fn ok(body: impl Into<Vec<u8>>) -> Self {
        Self::new(200, body)
    }

    /// Sends `piece` again and again.
    pub fn endless(piece: impl Into<Vec<u8>>) -> Self {
        Self { is_endless: true, ..Self::ok(piece) }
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }

    fn write(&self, mut stream: &TcpStream, has_body: bool) -> io::Result<()> {
        let length =
            if self.is_endless { String::new() } else { format!("content-length: {}\r\n", self.body.len()) };
        stream.write_all(
            format!("HTTP/1.1 {} X\r\n{}{length}connection: close\r\n\r\n", self.status, self.headers)
                .as_bytes(),
        )?;
        (0..if self.is_endless { usize::MAX } else { has_body.into() })
            .try_for_each(|_| stream.write_all(&self.body))
    }
}

impl Server {
    pub fn start(answer: impl FnMut(&Request) -> Response + Send + 'static) -> Self {
        let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(answer)));
        let server =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = server.requests.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (answer, requests) = (answer.clone(), requests.clone());
                std::thread::spawn(move || {
                    let request = Request::read(&stream)?;
                    requests.lock().unwrap().push(request.clone());
                    let response = answer.lock().unwrap()(&request);
                    response.write(&stream, request.method != "HEAD").ok()
                });
            }
        });
        server
    }

    /// Those since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}
