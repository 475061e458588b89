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

use super::pipeline::Pipeline;

/// After a page, the trace has this many times as long to itself. So scrapes take at most a fifth
/// of its time, however many come.
const REST_FACTOR: u32 = 4;

/// Where the metrics are served, and under what name.
pub(crate) struct Endpoint {
    pub(crate) address: SocketAddr,
    pub(crate) prefix: String,
}

/// The port, taken before anything is attached. Clients wait in its backlog until the trace starts.
pub(super) struct Listener<'a> {
    socket: TcpListener,
    prefix: &'a str,
}

impl<'a> Listener<'a> {
    pub(super) fn open(Endpoint { address, prefix }: &'a Endpoint, plan: &Plan) -> Result<Self> {
        if plan.aggregates.is_empty() {
            return Err(Error::request("--listen serves tables, and this trace has none").hint(
                "add one, such as --count or --hist EXPR, or in a script `@calls = count()`",
            ));
        }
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
        Ok(Self { socket, prefix })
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
    pub(super) fn serve(Listener { socket, prefix }: Listener<'_>, plan: &'a Plan) -> Result<Self> {
        let address = socket.local_addr().doing(|| "read the address of --listen")?;
        let server = Server::start(socket).doing(|| "start the server of --listen")?;
        notice::plain(format_args!("serving metrics at http://{address}/metrics"));
        Ok(Self {
            totals: plan.aggregates.iter().map(Totals::new).collect(),
            exposition: Exposition::new(prefix, plan),
            server,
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
