//! The options that serve a trace's tables as metrics.

use std::net::{Ipv4Addr, SocketAddr};

use probe_output::metrics;

use crate::session::Endpoint;

#[derive(clap::Args)]
pub(in crate::cli) struct MetricsArgs {
    /// Serve the tables to Prometheus at /metrics; the address is 127.0.0.1 unless given
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = parse_address)]
    pub(in crate::cli) listen: Option<SocketAddr>,

    /// What the names of the metrics start with [default: bprobe]
    #[arg(long, value_name = "NAME", requires = "listen", value_parser = parse_prefix)]
    metric: Option<String>,
}

impl MetricsArgs {
    pub(super) fn endpoint(&self) -> Option<Endpoint> {
        let prefix = self.metric.as_deref().unwrap_or("bprobe").to_owned();
        Some(Endpoint { address: self.listen?, prefix })
    }
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let port = text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>();
    port.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse()).map_err(|_| {
        "expected a port up to 65535, or an IP address with one, such as 0.0.0.0:9435 or [::1]:9435"
    })
}

fn parse_prefix(text: &str) -> Result<String, &'static str> {
    metrics::is_valid_name(text)
        .then(|| text.to_owned())
        .ok_or("a metric's name has only ASCII letters, digits and `_`, and no digit at its start")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_loopback_unless_given() {
        let parsed = |text| parse_address(text).ok().map(|address| address.to_string());
        let good = ["80", "localhost:80", "0.0.0.0:80", "[::1]:80"].map(|it| parsed(it).unwrap());
        assert_eq!(good, ["127.0.0.1:80", "127.0.0.1:80", "0.0.0.0:80", "[::1]:80"]);
        assert!(["", ":80", "65536", "::1", "host:80"].iter().all(|it| parsed(it).is_none()));
    }
}
