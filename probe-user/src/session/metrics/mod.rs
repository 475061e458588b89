//! `--listen`: keeping the tables' totals, and answering scrapes between the turns of a trace.

mod server;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::time::Instant;

use probe_backend::Backend;
use probe_common::plan::{Counter, Plan, Snapshot};
use probe_host::error::{Doing, Error, Result};
use probe_host::notice;
use probe_output::metrics::{Exposition, RunCounts, Totals};
use server::Server;

use super::pipeline::{Pipeline, REST_FACTOR};

/// Where the metrics are served, and under what name.
pub(crate) struct Endpoint {
    pub(crate) address: SocketAddr,
    pub(crate) prefix: String,
}

/// The port, taken before anything is attached. Clients wait in its backlog until the trace starts,
/// unless it stands by.
pub(crate) struct Listener<'a> {
    socket: TcpListener,
    server: Option<Server>,
    prefix: &'a str,
}

impl<'a> Listener<'a> {
    pub(crate) fn open(Endpoint { address, prefix }: &'a Endpoint) -> Result<Self> {
        let socket = TcpListener::bind(address).map_err(|cause| {
            let refusal = |why| Error::system(format!("can't listen on {address}: {why}"));
            match cause.kind() {
                ErrorKind::AddrInUse => refusal("the port is in use".to_owned())
                    .hint("`ss -ltnp` shows who has it; `--listen 0` takes a free one"),
                ErrorKind::PermissionDenied => refusal(cause.to_string())
                    .hint("a port below 1024 needs CAP_NET_BIND_SERVICE; take a higher one"),
                _ => refusal(cause.to_string())
                    .hint("give an address of this machine, or only a port for 127.0.0.1"),
            }
        })?;
        Ok(Self { socket, server: None, prefix })
    }

    /// Call it often while there is nothing to trace yet, which may last for good on a node without
    /// the pods. The health check passes, and a scrape gets no series.
    pub(crate) fn stand_by(&mut self) -> Result<()> {
        let server = self.take_server()?;
        server.waiting().into_iter().for_each(|scrapes| server.answer(scrapes, String::new()));
        self.server = Some(server);
        Ok(())
    }

    fn take_server(&mut self) -> Result<Server> {
        if let Some(server) = self.server.take() {
            return Ok(server);
        }
        let address = self.socket.local_addr().doing(|| "read the address of --listen")?;
        let server = self.socket.try_clone().and_then(Server::start);
        let server = server.doing(|| "start the server of --listen")?;
        notice::plain(format_args!("serving metrics at http://{address}/metrics"));
        Ok(server)
    }

    pub(super) fn check(plan: &Plan) -> Result<()> {
        if plan.aggregates.is_empty() {
            return Err(Error::request("--listen serves tables, and this trace has none").hint(
                "add one, such as --count or --hist EXPR, or in a script `@calls = count()`",
            ));
        }
        Ok(())
    }
}

pub(super) struct Metrics<'a> {
    /// One for each aggregate.
    pub(super) totals: Vec<Totals<'a>>,
    exposition: Exposition,
    server: Server,
    /// The highest count so far of each kind of loss. The kernel's part of one goes with its probe.
    losses: BTreeMap<&'static str, u64>,
    rests_until: Instant,
}

impl<'a> Metrics<'a> {
    pub(super) fn serve(mut listener: Listener<'_>, plan: &'a Plan) -> Result<Self> {
        Ok(Self {
            totals: plan.aggregates.iter().map(Totals::new).collect(),
            exposition: Exposition::new(listener.prefix, plan),
            server: listener.take_server()?,
            losses: BTreeMap::new(),
            rests_until: Instant::now(),
        })
    }
}

impl Pipeline<'_> {
    /// Enters what an aggregate's table held when it was reset.
    pub(super) fn keep_for_metrics(
        &mut self,
        index: usize,
        taken: &Snapshot,
        backend: &mut dyn Backend,
    ) -> Result<()> {
        let Some(metrics) = &mut self.metrics else { return Ok(()) };
        self.decoder.sync();
        metrics.totals[index].note_reset(taken, &mut self.decoder, &mut |id| backend.read(id))
    }

    /// Gives all the clients that wait the same new page. `has_room` is about the output.
    pub(super) fn answer_scrapes(
        &mut self,
        backend: &mut dyn Backend,
        out: &mut Vec<u8>,
        has_room: bool,
    ) -> Result<()> {
        let rested = self.metrics.as_ref().filter(|it| it.rests_until <= Instant::now());
        let Some(scrapes) = rested.and_then(|it| it.server.waiting()) else { return Ok(()) };
        let began = Instant::now();
        // Only a script's records print anything, and so have to wait while the output is blocked.
        if has_room || !self.is_script() {
            // This switches no table, but tracefs first runs the handlers of all hits so far.
            backend.rotate(&[])?;
            self.catch_up(backend, out)?;
        }
        let (hits, losses) = (backend.counter(Counter::Hits)?.unwrap_or(0), self.losses(backend)?);
        let Some(metrics) = &mut self.metrics else { return Ok(()) };
        let highest = |(reason, count): (&'static str, u64)| {
            (reason, count.max(metrics.losses.get(reason).copied().unwrap_or(0)))
        };
        metrics.losses = losses.into_iter().map(highest).collect();
        for totals in &mut metrics.totals {
            let current = totals.table().map(|id| backend.read(id)).transpose()?;
            self.decoder.sync();
            let read_table = &mut |id| backend.read(id);
            totals.update(&current.unwrap_or_default(), &mut self.decoder, read_table)?;
        }
        let counts = RunCounts { hits, losses: &metrics.losses };
        metrics.server.answer(scrapes, metrics.exposition.page(&metrics.totals, &counts));
        metrics.rests_until = Instant::now() + began.elapsed() * REST_FACTOR;
        Ok(())
    }

    /// The losses that are known, under the names that the summary has for them.
    fn losses(&self, backend: &mut dyn Backend) -> Result<Vec<(&'static str, u64)>> {
        let mut losses = vec![
            ("lost", Some(self.books.lost(backend)?)),
            ("missed", self.books.missed(backend)?),
            ("gap", Some(self.books.gaps)),
            ("undecided", backend.counter(Counter::Undecided)?),
            ("stackless", backend.counter(Counter::LostStacks)?),
        ];
        if self.is_script() {
            losses.push(("skipped", backend.counter(Counter::Skipped)?));
        }
        if let Some(spans) = &self.plan.open_spans {
            let Snapshot { dropped, unreadable, .. } = backend.read(spans.table)?;
            losses.extend([("dropped_span", Some(dropped)), ("keyless", Some(unreadable))]);
        }
        Ok(losses.into_iter().filter_map(|(reason, count)| Some((reason, count?))).collect())
    }
}
