//! A thread that works at intervals, for as long as its handle lives.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Dropping it closes the channel, which wakes the thread, and then waits for the thread's end.
pub struct Worker(Option<(Sender<()>, JoinHandle<()>)>);

impl Worker {
    /// `work` is given a way to sleep, which answers false as soon as the worker is dropped.
    pub fn spawn(
        work: impl FnOnce(&dyn Fn(Duration) -> bool) + Send + 'static,
    ) -> io::Result<Self> {
        let (alive, end) = mpsc::channel();
        let sleep = move |time| end.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
        Ok(Self(Some((alive, thread::Builder::new().spawn(move || work(&sleep))?))))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((alive, thread)) = self.0.take() {
            drop(alive);
            drop(thread.join());
        }
    }
}
