//! Carrying out the actions that a script's handlers send to user space.

use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;

use probe_backend::Backend;
use probe_common::record::Layout;
use probe_common::script::Action;
use probe_host::error::{Error, Result};
use probe_host::escape::harmless;
use probe_host::notice;
use probe_host::sys::{clock, interrupt};
use probe_output::{Round, Table, Value, bpftrace};

use super::pipeline::Pipeline;
use super::shell;

impl Pipeline<'_> {
    /// Returns whether the action added to the output.
    pub(super) fn perform(
        &mut self,
        action: &Action,
        layout: &Layout,
        record: &[u8],
        backend: &mut dyn Backend,
        out: &mut Vec<u8>,
    ) -> Result<bool> {
        let slots = layout.fields.iter().map(|field| &field.slot);
        self.decoder.keeps_cuts = matches!(action, Action::System { .. });
        let arguments = self.decoder.values(slots, record, &mut |table| backend.read(table));
        self.decoder.keeps_cuts = false;
        let arguments = arguments?;
        let number = |index: usize| arguments.get(index).and_then(Value::number);
        let text = match action {
            Action::Print { format } => bpftrace::printf(format, &arguments)?,
            Action::PrintValue => bpftrace::printf("%s\n", &arguments)?,
            Action::Join { separator } => {
                arguments.iter().map(|list| bpftrace::joined(list, separator) + "\n").collect()
            }
            Action::Cat { format, max_bytes } => {
                self.cat(&bpftrace::path(format, &arguments)?, *max_bytes as usize)
            }
            Action::System { format } => match self.system(format, &arguments) {
                Some(output) => output,
                None => return Ok(false),
            },
            Action::Complain { format, is_error } => {
                for line in bpftrace::printf(format, &arguments)?.lines() {
                    if *is_error { notice::fail(&Error::system(line)) } else { notice::warn(line) }
                }
                return Ok(false);
            }
            Action::Map { index, prints, reset } => {
                let given = |index| u64::try_from(number(index)?).ok().filter(|it| *it > 0);
                let top = given(0).map(|top| top as usize).or(self.options.top);
                let table = self.requested_table(*index, *prints, *reset, top, backend)?;
                if *prints {
                    let round = Round::Requested { time: clock::now() };
                    self.printer.tables(out, &[Table { divisor: given(1), ..table }], round);
                }
                return Ok(*prints);
            }
            Action::Measure { index, max_keys } => {
                let key = record.get(Action::KEY as usize..).unwrap_or_default();
                let (sample, read) =
                    ((key, number(0).unwrap_or(0) as u64), &mut |id| backend.read(id));
                self.builders[*index].add_keyed(
                    sample,
                    *max_keys as usize,
                    &mut self.decoder,
                    read,
                )?;
                if let Some(metrics) = &mut self.metrics {
                    let totals = &mut metrics.totals[*index];
                    totals.add_keyed(sample, *max_keys as usize, &mut self.decoder, read)?;
                }
                return Ok(false);
            }
            Action::Exit => {
                self.exit_status.get_or_insert(number(0).unwrap_or(0) as u8);
                return Ok(false);
            }
        };
        if !self.options.format.has_place_for_text() {
            text.lines().for_each(notice::plain);
        } else {
            self.printer.printed(out, &text);
        }
        Ok(true)
    }

    /// The command's output, if it ran.
    fn system(&mut self, format: &str, arguments: &[Value<'_>]) -> Option<String> {
        // After Ctrl-C, only the commands of `end` may keep the run from ending.
        let must_end = || !self.is_finishing && interrupt::check().is_err();
        if must_end() {
            self.books.unrun_commands += 1;
            return None;
        }
        let command = bpftrace::shell_command(format, arguments);
        command.and_then(|it| shell::output_of(&it, must_end)).inspect_err(notice::warn_about).ok()
    }

    fn cat(&mut self, path: &str, max_bytes: usize) -> String {
        let mut bytes = start_of(path, max_bytes).unwrap_or_else(|cause| {
            notice::warn(format_args!("cat can't read {path}: {cause}"));
            Vec::new()
        });
        if bytes.len() > max_bytes && self.long_files.insert(path.to_owned()) {
            notice::warn(format_args!("cat prints only the first {max_bytes} bytes of {path}"));
        }
        bytes.truncate(max_bytes);
        harmless(&String::from_utf8_lossy(&bytes)).into_owned()
    }
}

/// One byte more than `cat` prints. A pipe or a terminal must not hold up the trace.
fn start_of(path: &str, max_bytes: usize) -> io::Result<Vec<u8>> {
    let file =
        OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let mut bytes = Vec::new();
    file.take(max_bytes as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
