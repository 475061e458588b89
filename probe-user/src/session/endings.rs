//! What ends a trace from outside: signals, and the end of a process.

use std::future::{pending, poll_fn};
use std::os::fd::OwnedFd;
use std::task::Poll;
use std::time::Duration;
use std::{io, thread};

use probe_host::error::{Doing, Error, Result};
use probe_host::sys;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::net::unix::pipe::Receiver;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// How often a process is looked at where the kernel has no pidfd.
const PROCESS_POLL: Duration = Duration::from_millis(20);

pub(super) struct Signals {
    streams: Vec<Signal>,
    pub(super) has_arrived: bool,
}

impl Signals {
    pub(super) fn install() -> Result<Self> {
        let hangup = (!sys::signal::ignores_hangup()).then(SignalKind::hangup);
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup);
        let streams = kinds.map(signal).collect::<io::Result<_>>().doing(|| "handle signals")?;
        Ok(Self { streams, has_arrived: false })
    }

    /// Waits for at most `time`, or with zero just takes a look.
    pub(super) async fn pause(&mut self, time: Duration) {
        let arrival = poll_fn(|context| {
            let any = self.streams.iter_mut().any(|stream| stream.poll_recv(context).is_ready());
            if any { Poll::Ready(()) } else { Poll::Pending }
        });
        let timeout = async {
            if time.is_zero() {
                tokio::task::yield_now().await
            } else {
                tokio::time::sleep(time).await
            }
        };
        tokio::select! {
            biased;
            () = arrival => self.has_arrived = true,
            () = timeout => {}
        }
    }
}

/// Waits for processes to end. With none, it waits forever.
#[derive(Default)]
pub(super) struct ProcessEnd(Vec<Receiver>);

impl ProcessEnd {
    pub(super) fn when_readable(signal: io::Result<OwnedFd>) -> Result<Self> {
        // Nothing is ever read, so a pidfd serves as well as a pipe.
        let watched = signal.and_then(Receiver::from_owned_fd_unchecked);
        Ok(Self(vec![watched.doing(|| "watch for the process's end")?]))
    }

    pub(super) fn of_all(pids: &[u32]) -> Result<Self> {
        let ends: Result<Vec<Self>> = pids.iter().copied().map(Self::of).collect();
        Ok(Self(ends?.into_iter().flat_map(|end| end.0).collect()))
    }

    fn of(pid: u32) -> Result<Self> {
        let pidfd = i32::try_from(pid)
            .ok()
            .and_then(Pid::from_raw)
            .filter(|_| !sys::is_withheld("pidfd"))
            .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        match pidfd {
            Some(pidfd) => Self::when_readable(Ok(pidfd)),
            None => Self::by_polling(pid),
        }
    }

    fn by_polling(pid: u32) -> Result<Self> {
        let born = birth_of_living(pid).ok_or_else(|| {
            Error::request(format!("there is no process {pid}")).hint("`pgrep NAME` finds a pid")
        })?;
        Self::when_readable(io::pipe().and_then(|(ended, running)| {
            thread::Builder::new().name("watch".into()).spawn(move || {
                while birth_of_living(pid) == Some(born) {
                    thread::sleep(PROCESS_POLL);
                }
                drop(running);
            })?;
            Ok(ended.into())
        }))
    }

    pub(super) async fn reached(&self) {
        if self.0.is_empty() {
            return pending().await;
        }
        for signal in &self.0 {
            drop(signal.readable().await);
        }
    }
}

/// A process's start time, which differs if its pid is reused. `None` once it has ended.
fn birth_of_living(pid: u32) -> Option<u64> {
    let fields = sys::tasks::stat_fields(pid)?;
    let (state, threads, started) = (&**fields.first()?, &**fields.get(17)?, fields.get(19)?);
    // The main thread also shows as a zombie if it has exited while other threads still run.
    let has_ended = matches!(state, "Z" | "X") && matches!(threads, "0" | "1");
    started.parse().ok().filter(|_| !has_ended)
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[tokio::test]
    async fn an_end_is_seen_with_and_without_a_pidfd() {
        for watch in [ProcessEnd::of, ProcessEnd::by_polling] {
            let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
            let end = watch(child.id()).unwrap();
            assert!(birth_of_living(child.id()).is_some());
            child.kill().unwrap();
            end.reached().await;
            assert_eq!(birth_of_living(child.id()), None);
            child.wait().unwrap();
        }
    }

    #[tokio::test]
    async fn a_missing_process_is_a_wrong_request() {
        assert_eq!(ProcessEnd::of(u32::MAX).err().unwrap().exit_status(), 2);
    }
}
