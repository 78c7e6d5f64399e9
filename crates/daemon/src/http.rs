//! Serves /metrics and /health. It can only read what the loop has posted.
//!
//! One thread polls every connection and waits for none. When there are too many, the oldest is
//! closed, so idle or slow clients never keep a new one out.

use crate::Error;
use rustix::event::{PollFd, PollFlags, poll};
use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Far more than scrapers and probes need, and few of the 1024 descriptors of a default limit.
const MAX_CLIENTS: usize = 64;
/// The wait after a failure, such as a lack of descriptors.
const BACK_OFF: Duration = Duration::from_millis(100);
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

struct Client {
    stream: TcpStream,
    request: Vec<u8>,
    /// What is left to send, once the request is whole.
    answer: Option<VecDeque<u8>>,
}

impl Client {
    /// Fails with `WouldBlock` while there is more to do.
    fn advance(&mut self, board: &Board) -> io::Result<()> {
        loop {
            if let Some(answer) = &mut self.answer {
                while !answer.is_empty() {
                    answer.drain(..self.stream.write(answer.as_slices().0)?);
                }
                return Ok(());
            }
            let mut more = [0; MAX_REQUEST];
            match self.stream.read(&mut more[self.request.len()..])? {
                0 => return Err(io::ErrorKind::InvalidData.into()),
                length => self.request.extend(&more[self.request.len()..][..length]),
            }
            if self.request.windows(2).any(|pair| pair == b"\n\r" || pair == b"\n\n") {
                let answer = board.answer(&String::from_utf8_lossy(&self.request));
                self.answer = Some(answer.into_bytes().into());
            }
        }
    }
}

impl Board {
    pub fn serve(address: Option<SocketAddr>) -> Result<Self, Error> {
        let posted = Posted { metrics: "# EOF\n".into(), beat: Instant::now() };
        let board = Self(Arc::new(Mutex::new(posted)));
        let Some(address) = address else { return Ok(board) };
        let listener = TcpListener::bind(address).map_err(|error| Error::Listen(address, error))?;
        listener.set_nonblocking(true)?;
        tracing::info!("serving http://{}/metrics", listener.local_addr()?);
        let (own, mut clients) = (board.clone(), VecDeque::new());
        std::thread::Builder::new().spawn(move || {
            loop {
                if own.turn(&listener, &mut clients).is_err() {
                    clients.pop_front();
                    std::thread::sleep(BACK_OFF);
                }
            }
        })?;
        Ok(board)
    }

    /// Serves the clients that are ready, and then accepts at most one more.
    fn turn(&self, listener: &TcpListener, clients: &mut VecDeque<Client>) -> io::Result<()> {
        let waits = clients.iter().map(|client| {
            let event = if client.answer.is_some() { PollFlags::OUT } else { PollFlags::IN };
            PollFd::new(&client.stream, event)
        });
        let mut waits = Vec::from_iter(waits.chain([PollFd::new(listener, PollFlags::IN)]));
        poll(&mut waits, None)?;
        let mut ready = Vec::from_iter(waits.iter().map(|w| !w.revents().is_empty())).into_iter();
        let would_block = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
        clients
            .retain_mut(|c| ready.next() == Some(false) || c.advance(self).is_err_and(would_block));
        if ready.next() == Some(true) {
            let (stream, _) = listener.accept()?;
            stream.set_nonblocking(true)?;
            clients.drain(..clients.len().saturating_sub(MAX_CLIENTS - 1));
            clients.push_back(Client { stream, request: Vec::new(), answer: None });
        }
        Ok(())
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

    fn answer(&self, request: &str) -> String {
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
        format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n{body}"
        )
    }
}
