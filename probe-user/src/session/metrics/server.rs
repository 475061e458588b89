//! The HTTP server of `--listen`. It has a thread of its own, so the trace never waits for a client.
//!
//! A connection carries one request. What clients can hold is bounded in time, in connections and
//! in pages, and at each bound the oldest gives way, so idle clients can't lock out a scrape.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use probe_output::metrics;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::sleep;

const MOST_CONNECTIONS: usize = 64;
/// A client that still reads its page when so many newer ones were made is cut off.
const MOST_PAGES: u64 = 4;
const LONGEST_REQUEST: usize = 16 << 10;
const REQUEST_TIME: Duration = Duration::from_secs(10);
const CONNECTION_TIME: Duration = Duration::from_secs(60);
/// Without it, a lack of descriptors would make `accept` spin.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// A client that waits for a page and its serial number.
pub(super) struct Scrape(oneshot::Sender<(Bytes, u64)>);

/// Dropping it closes the port and all connections.
pub(super) struct Server {
    scrapes: mpsc::Receiver<Scrape>,
    newest_page: watch::Sender<u64>,
}

/// The server's side of [`Server`].
#[derive(Clone)]
struct Link {
    scrapes: mpsc::SyncSender<Scrape>,
    newest_page: watch::Receiver<u64>,
}

impl Server {
    pub(super) fn start(socket: std::net::TcpListener) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        socket.set_nonblocking(true)?;
        let listener = {
            let _context = runtime.enter();
            TcpListener::from_std(socket)?
        };
        let (sender, scrapes) = mpsc::sync_channel(4 * MOST_CONNECTIONS);
        let newest_page = watch::Sender::new(0);
        let link = Link { scrapes: sender, newest_page: newest_page.subscribe() };
        let mut until_dropped = newest_page.subscribe();
        thread::Builder::new().name("metrics".into()).spawn(move || {
            runtime.block_on(async {
                tokio::select! {
                    () = accept_all(listener, link) => {}
                    _ = until_dropped.wait_for(|_| false) => {}
                }
            });
        })?;
        Ok(Self { scrapes, newest_page })
    }

    /// The clients that wait now, if there are any.
    pub(super) fn waiting(&self) -> Option<Vec<Scrape>> {
        let all = self.scrapes.try_iter().take(4 * MOST_CONNECTIONS);
        Some(Vec::from_iter(all.filter(|it| !it.0.is_closed()))).filter(|all| !all.is_empty())
    }

    pub(super) fn answer(&self, scrapes: Vec<Scrape>, page: String) {
        self.newest_page.send_modify(|serial| *serial += 1);
        let answer = (Bytes::from(page), *self.newest_page.borrow());
        // This fails for a client that has left.
        scrapes.into_iter().for_each(|scrape| _ = scrape.0.send(answer.clone()));
    }
}

async fn accept_all(listener: TcpListener, link: Link) {
    let mut connections: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(PAUSE_AFTER_ERROR).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MOST_CONNECTIONS {
            connections.pop_front().inspect(|oldest| oldest.abort());
        }
        connections.push_back(tokio::spawn(converse(stream, link.clone())));
        // In a burst, those that were accepted get their turn before they are the oldest.
        tokio::task::yield_now().await;
    }
}

async fn converse(stream: TcpStream, Link { scrapes, mut newest_page }: Link) {
    let held_page = OnceLock::new();
    let service = service_fn(|request: hyper::Request<_>| {
        let (scrapes, held_page) = (&scrapes, &held_page);
        let (head, _body) = request.into_parts();
        async move {
            Ok::<_, Infallible>(match (head.method, head.uri.path()) {
                (Method::GET | Method::HEAD, "/metrics") => scrape(scrapes, held_page).await,
                (Method::GET | Method::HEAD, "/healthz") => plain(StatusCode::OK, "ok\n"),
                (_, "/metrics" | "/healthz") => {
                    let mut refusal = plain(StatusCode::METHOD_NOT_ALLOWED, "use GET\n");
                    refusal.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
                    refusal
                }
                _ => plain(StatusCode::NOT_FOUND, "there are only /metrics and /healthz\n"),
            })
        }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(LONGEST_REQUEST)
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIME)
        .serve_connection(TokioIo::new(stream), service);
    let is_old = |newest: &u64| held_page.get().is_some_and(|held| *newest >= held + MOST_PAGES);
    tokio::select! {
        biased;
        _ = connection => {}
        _ = newest_page.wait_for(is_old) => {}
        () = sleep(CONNECTION_TIME) => {}
    }
}

async fn scrape(
    scrapes: &mpsc::SyncSender<Scrape>,
    held_page: &OnceLock<u64>,
) -> Response<Full<Bytes>> {
    let (sender, answer) = oneshot::channel();
    // If the queue is full, this drops the sender, and the wait ends at once.
    drop(scrapes.try_send(Scrape(sender)));
    let Ok((page, serial)) = answer.await else {
        return plain(StatusCode::SERVICE_UNAVAILABLE, "the trace is busy, or has ended\n");
    };
    held_page.get_or_init(|| serial);
    response(StatusCode::OK, metrics::CONTENT_TYPE, page)
}

fn plain(status: StatusCode, text: &'static str) -> Response<Full<Bytes>> {
    response(status, "text/plain; charset=utf-8", text.into())
}

fn response(status: StatusCode, content_type: &'static str, body: Bytes) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    // A browser must not take traced text for a web page.
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
