//! Picking the back end that this kernel and our rights allow.

use probe_host::error::{Error, Result};
use probe_host::notice;

use super::bpf::{self, Availability};
use super::{Backend, Setup, tracefs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Auto,
    Bpf,
    Tracefs,
}

#[derive(Clone, Copy)]
pub enum Chosen {
    Bpf,
    Tracefs,
}

/// Starts to test the kernel's features on a thread, beside the reading of debug info.
pub fn warm_up(choice: Choice) {
    if choice != Choice::Tracefs {
        drop(std::thread::Builder::new().spawn(bpf::features));
    }
}

pub fn choose(choice: Choice) -> Result<Chosen> {
    if choice == Choice::Tracefs {
        return tracefs::availability().map(|()| Chosen::Tracefs);
    }
    match (bpf::availability(), choice) {
        (Availability::Yes, _) => Ok(Chosen::Bpf),
        (Availability::No(reason), Choice::Bpf) => {
            Err(Error::system(format!("BPF can't be used: {reason}"))
                .hint("leave out --backend, and bprobe uses tracefs"))
        }
        (Availability::No(reason) | Availability::Denied(reason), Choice::Auto)
            if tracefs::availability().is_ok() =>
        {
            notice::note(format_args!("using tracefs, since BPF can't be used: {reason}"));
            Ok(Chosen::Tracefs)
        }
        (Availability::No(reason), _) => tracefs::availability()
            .map(|()| Chosen::Tracefs)
            .map_err(|error| error.hint(format!("BPF can't be used either: {reason}"))),
        (Availability::Denied(reason), _) => Err(Error::system("permission to trace is denied")
            .hint(reason)
            .hint("`bprobe explain` needs no root, and `bprobe doctor` checks the rest")),
    }
}

/// What [`choose`] will come to, without a word to the user. It is true where nothing can be traced.
pub fn expects_bpf(choice: Choice) -> bool {
    match choice {
        Choice::Auto => {
            let found = probe_host::sys::limits::with_locked_memory(bpf::availability);
            matches!(found, Availability::Yes) || tracefs::availability().is_err()
        }
        chosen => chosen == Choice::Bpf,
    }
}

impl Chosen {
    /// Whether a loop can have thousands of turns. Without `bpf_loop`, the verifier walks each of them.
    pub fn has_long_loops(self) -> bool {
        match self {
            Self::Bpf => bpf::features().code.long_loops,
            Self::Tracefs => true,
        }
    }

    /// The run has no sites yet: see [`Backend::add_sites`].
    pub fn open<'a>(self, setup: Setup<'a>) -> Result<Box<dyn Backend + 'a>> {
        Ok(match self {
            Self::Bpf => Box::new(bpf::Bpf::open(setup, bpf::features())?),
            Self::Tracefs => Box::new(tracefs::Run::open(setup)?),
        })
    }
}
