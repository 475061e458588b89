//! Scraping bprobe: directly, and through a real Prometheus on loopback.

use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::{Process, Test, wait_until};

/// The `ADDRESS:PORT` at which a bprobe with `--listen` serves. Give it port 0, for a free one.
#[track_caller]
pub fn metrics_address(bprobe: &mut Process) -> String {
    bprobe.wait_for("/metrics");
    let stderr = bprobe.output().stderr;
    let url = stderr.split_once("serving metrics at http://").expect("the server's address").1;
    url.split('/').next().expect("an address").to_owned()
}

/// Sends a request such as `GET /metrics`, and returns the answer's status and body.
pub fn http(address: &str, request: &str) -> io::Result<(u16, String)> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(crate::process::PATIENCE))?;
    // With HTTP/1.0, a body comes in one piece.
    stream.write_all(format!("{request} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    let parts = answer
        .split_once("\r\n\r\n")
        .and_then(|(head, body)| Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned())));
    parts.ok_or_else(|| io::Error::other(format!("no HTTP answer: {answer:?}")))
}

/// A server that scrapes one target each second. Its cases need [`crate::Feature::Prometheus`].
pub struct Prometheus {
    address: String,
    _process: Process,
}

impl Prometheus {
    /// `target` is an `ADDRESS:PORT`.
    pub fn start(t: &Test, target: &str) -> Self {
        let config = format!(
            "global: {{scrape_interval: 1s}}\n\
             scrape_configs: [{{job_name: bprobe, static_configs: [{{targets: ['{target}']}}]}}]\n"
        );
        fs::write(t.file("prometheus.yml"), config).expect("a file for the configuration");
        let mut process = t.spawn(
            "prometheus --config.file prometheus.yml --storage.tsdb.path prometheus-data \
             --web.listen-address 127.0.0.1:0",
        );
        process.wait_for("Listening on");
        let log = process.output().stderr;
        let line = log.split_once("Listening on").and_then(|(_, rest)| rest.split_once("address="));
        let address = line.and_then(|(_, rest)| rest.split_whitespace().next());
        Self { address: address.expect("the address in the log").to_owned(), _process: process }
    }

    /// Waits until a PromQL query has a result, and returns the labels and the value of each of its
    /// series. To wait for a figure, put it in the query: `bprobe_hits_total == 7`.
    #[track_caller]
    pub fn query(&self, query: &str) -> Vec<(Value, f64)> {
        let encoded = String::from_iter(query.bytes().map(|byte| format!("%{byte:02X}")));
        let mut found = Vec::new();
        wait_until(|| {
            let answer = http(&self.address, &format!("GET /api/v1/query?query={encoded}"));
            let (status, body) = answer.map_err(|cause| cause.to_string())?;
            assert_ne!(status, 400, "Prometheus rejects `{query}`: {body}");
            let answer: Value = serde_json::from_str(&body).map_err(|_| body.clone())?;
            found = answer["data"]["result"].as_array().cloned().unwrap_or_default();
            if found.is_empty() { Err(format!("`{query}` gives {body}")) } else { Ok(()) }
        });
        let number = |series: &Value| series["value"][1].as_str()?.parse().ok();
        found.iter().map(|it| (it["metric"].clone(), number(it).expect("a number"))).collect()
    }
}
