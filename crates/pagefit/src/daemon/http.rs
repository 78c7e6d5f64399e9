//! Serves /metrics and /health. It can only read what the loop has posted.

use crate::output::{failure, note};
use anyhow::Result;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// So many clients are served at once, each for so long.
const CLIENTS: usize = 4;
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_REQUEST: usize = 8 << 10;
/// The loop is taken to be stuck after this long without a step.
const STUCK: Duration = Duration::from_secs(60);
const METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

struct Posted {
    metrics: Arc<str>,
    beat: Instant,
}

#[derive(Clone)]
pub struct Board(Arc<Mutex<Posted>>);

fn time_left(deadline: Instant) -> io::Result<Option<Duration>> {
    let left = deadline.checked_duration_since(Instant::now());
    left.map(Some).ok_or(io::ErrorKind::TimedOut.into())
}

fn read_request(client: &mut TcpStream, deadline: Instant) -> io::Result<String> {
    let (mut head, mut length) = ([0; MAX_REQUEST], 0);
    let is_whole = |head: &[u8]| head.windows(2).any(|pair| pair == b"\n\r" || pair == b"\n\n");
    while !is_whole(&head[..length]) {
        client.set_read_timeout(time_left(deadline)?)?;
        match client.read(&mut head[length..])? {
            0 => return Err(io::ErrorKind::InvalidData.into()),
            more => length += more,
        }
    }
    Ok(String::from_utf8_lossy(&head[..length]).into_owned())
}

impl Board {
    pub fn serve(address: Option<SocketAddr>) -> Result<Self> {
        let posted = Posted { metrics: "# EOF\n".into(), beat: Instant::now() };
        let board = Self(Arc::new(Mutex::new(posted)));
        let Some(address) = address else { return Ok(board) };
        let listener = Arc::new(TcpListener::bind(address).map_err(|error| {
            let fix = "set listen to another address, or to \"off\"";
            failure(format!("cannot listen on {address}: {error}"), fix)
        })?);
        note(&format!("serving http://{}/metrics", listener.local_addr()?));
        for _ in 0..CLIENTS {
            let (listener, board) = (listener.clone(), board.clone());
            std::thread::Builder::new().spawn(move || {
                for client in listener.incoming() {
                    match client {
                        Ok(client) => _ = board.answer(client),
                        Err(_) => std::thread::sleep(PATIENCE),
                    }
                }
            })?;
        }
        Ok(board)
    }

    fn posted(&self) -> MutexGuard<'_, Posted> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn post(&self, metrics: String) {
        self.posted().metrics = metrics.into();
    }

    pub fn beat(&self) {
        self.posted().beat = Instant::now();
    }

    fn answer(&self, mut client: TcpStream) -> io::Result<()> {
        let deadline = Instant::now() + PATIENCE;
        let request = read_request(&mut client, deadline)?;
        let mut words = request.split([' ', '?']);
        let (method, path) = (words.next().unwrap_or(""), words.next().unwrap_or(""));
        let plain = |status, text: &str| (status, "text/plain", Arc::from(text));
        let is_stuck = self.posted().beat.elapsed() > STUCK;
        let (status, kind, body) = match path {
            _ if !["GET", "HEAD"].contains(&method) => plain("501 Not Implemented", "use GET\n"),
            "/metrics" | "/health" if is_stuck => plain("503 Service Unavailable", "stuck\n"),
            "/metrics" => ("200 OK", METRICS, self.posted().metrics.clone()),
            "/health" => plain("200 OK", "ok\n"),
            _ => plain("404 Not Found", "try /metrics or /health\n"),
        };
        let (length, body) = (body.len(), if method == "HEAD" { "" } else { &body });
        let answer = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n{body}"
        );
        client.set_write_timeout(time_left(deadline)?)?;
        client.write_all(answer.as_bytes())
    }
}
