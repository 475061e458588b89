//! The paths of a run's events: reading them, and adding probes where they have led.

use probe_backend::{Backend, Chosen, Refusal};
use probe_common::plan::Plan;
use probe_common::record::{Field, Layout, Shape};
use probe_common::stack::Moment;
use probe_compiler::moves::Mover;
use probe_compiler::paths::{Explorer, Reading};
use probe_compiler::places::Targets;
use probe_host::error::{Error, Result, counted};
use probe_host::sys::clock::now;
use probe_output::{Decoder, Event, Named};

/// The longest path whose copy passes a verifier that walks each turn of the loop.
const MAX_STEPS_WITHOUT_LONG_LOOPS: u32 = 1024;

pub(crate) struct Paths<'a> {
    pub(crate) explorer: Explorer,
    pub(crate) targets: &'a Targets,
    pub(crate) mover: Option<Mover<'a>>,
}

/// Decodes the values of one event's steps.
struct StepReader<'d, 'a> {
    decoder: &'d mut Decoder<'a>,
    moment: Moment,
}

impl Reading<Named<'static>> for StepReader<'_, '_> {
    fn values(&mut self, fields: &[Field], bytes: &[u8]) -> Vec<Named<'static>> {
        self.decoder.detached_values(fields, bytes, self.moment.time)
    }

    fn locate(&mut self, address: u64) -> Option<(String, u64)> {
        self.decoder.symbolizer.link_address(self.moment, address)
    }
}

impl Paths<'_> {
    /// Refuses a `--max-path` that the kernel's verifier would reject.
    pub(crate) fn check_length(&self, backend: Chosen) -> Result<()> {
        let (asked, most) = (self.explorer.max_steps(), MAX_STEPS_WITHOUT_LONG_LOOPS);
        if asked <= most || backend.has_long_loops() {
            return Ok(());
        }
        Err(Error::system(format!(
            "this kernel's BPF can't copy a path of {asked} steps (Linux 5.17 and later can)"
        ))
        .hint(format!("use --max-path {most}, or --backend tracefs")))
    }

    /// Takes note of the probes that were just attached. `time` is from when on they fire.
    pub(super) fn attached(&mut self, refused: &[Refusal], time: u64) {
        self.explorer.attached(
            refused.iter().map(|it| (it.owner, it.reason.as_str())),
            time,
            self.targets,
        );
    }

    /// For the line that says what was attached.
    pub(super) fn describe(&self) -> String {
        let (probes, functions) = self.explorer.extent();
        format!(
            ", with {} inside {},",
            counted(probes as u64, "probe"),
            counted(functions as u64, "function")
        )
    }

    /// Gives a decoded event the path that its record holds.
    pub(super) fn complete(
        &mut self,
        event: &mut Event<'_>,
        (layout, record): (&Layout, &[u8]),
        decoder: &mut Decoder<'_>,
    ) {
        let slot =
            layout.fields.iter().map(|field| &field.slot).find(|slot| slot.shape == Shape::Path);
        let mut reader =
            StepReader { decoder, moment: Moment { pid: event.pid, time: Some(event.time) } };
        event.path = slot
            .map(|slot| self.explorer.read(event.site, (slot, record), self.targets, &mut reader));
    }

    /// Probes the functions that paths have led to, so that later calls show more.
    pub(super) fn follow(&mut self, run: &Plan, backend: &mut dyn Backend) -> Result<()> {
        if let Some(mut plan) = self.explorer.more_sites(run, self.targets) {
            self.mover.iter_mut().for_each(|mover| mover.move_steps(&mut plan));
            let refused = backend.add_sites(&plan)?;
            self.attached(&refused, now());
        }
        Ok(())
    }
}
