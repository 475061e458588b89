//! `cargo xtask demo`: bprobe's four main uses, on a small loopback workload.

use std::env;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::arch::Arch;
use crate::guest::{Guest, Kernel};
use crate::{host, workspace};

struct Step {
    title: &'static str,
    arguments: &'static [&'static str],
    messages: usize,
}

const STEPS: &[Step] = &[
    Step {
        title: "Values: a kernel function's arguments, by their names in the source",
        arguments: &["tcp_sendmsg", "sk->sk_state", "size"],
        messages: 4,
    },
    Step { title: "Stacks: who called it", arguments: &["tcp_sendmsg", "--stack"], messages: 1 },
    Step {
        title: "A histogram, kept in the kernel",
        arguments: &["tcp_sendmsg", "--hist", "size", "--by", "comm"],
        messages: 500,
    },
    Step {
        title: "The fallback: the same values through tracefs, as on a kernel without BPF",
        arguments: &["tcp_sendmsg", "sk->sk_state", "size", "--backend", "tracefs"],
        messages: 4,
    },
];

pub fn run(kernel: Option<Kernel>) -> Result<ExitCode> {
    let runs_here = kernel.is_none_or(|kernel| kernel.arch() == Arch::HOST);
    anyhow::ensure!(runs_here, "the demo runs this machine's programs; choose an x86-64 kernel");
    let bprobe = workspace::bprobe()?;
    if kernel.is_none() {
        if host::is_root() && Path::new("/sys/bus/event_source/devices/kprobe").exists() {
            return tour(&bprobe).map(|()| ExitCode::SUCCESS);
        }
        eprintln!("The demo needs root and a kernel with kprobes, so it runs in a QEMU guest.");
    }
    let guest = Guest {
        kernel: kernel.unwrap_or(Kernel::Trixie),
        dwarf: true,
        timeout: Duration::from_secs(600),
    };
    let command =
        [workspace::word(&env::current_exe()?)?, "demo-tour".to_owned(), workspace::word(&bprobe)?];
    Ok(guest.run(&command, &mut io::stdout())?.into())
}

/// Runs each step on the kernel that this process is on.
pub fn tour(bprobe: &Path) -> Result<()> {
    for (number, step) in (1..).zip(STEPS) {
        let shown = shlex::try_join(step.arguments.iter().copied())?;
        println!("\n{number}. {}\n\n$ bprobe attach {shown} -- WORKLOAD", step.title);
        let status = Command::new(bprobe)
            .arg("attach")
            .args(step.arguments)
            .arg("--")
            .arg(env::current_exe()?)
            .args(["demo-workload", &step.messages.to_string()])
            // A guest relays its two streams separately; one stream keeps the notes in their place.
            .stderr(io::stdout())
            .status()?;
        ensure!(status.success(), "bprobe ended with {status}");
    }
    Ok(())
}

/// Sends messages of mixed sizes to itself over TCP.
pub fn workload(messages: usize) -> Result<()> {
    const SIZES: [usize; 10] = [64, 300, 1400, 9000, 20, 100, 180, 240, 700, 2500];
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut client = TcpStream::connect(listener.local_addr()?)?;
    client.set_nodelay(true)?;
    let (mut server, _) = listener.accept()?;
    for size in SIZES.into_iter().cycle().take(messages) {
        let mut message = vec![0; size];
        client.write_all(&message)?;
        server.read_exact(&mut message)?;
    }
    Ok(())
}
