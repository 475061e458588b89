//! bprobe's memory while containers come and go, each with its own copy of the program.
//!
//! A thousand runs of runc would take an hour in an emulated guest. So each container is a process
//! in a chroot and a cgroup, with the state that runc would have written for it.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::answers;
use super::measure::{Bench, is_installed};
use super::table::Unit::{Bytes, Events};
use super::table::{heading, row, skipped};

const SIZES: [usize; 2] = [100, 1000];
const AT_ONCE: usize = 25;

struct Container {
    process: Child,
    /// Its root, its state and its cgroup.
    folders: [PathBuf; 3],
}

impl Container {
    /// Its process waits for the end of its stdin, and then calls `hit` once.
    fn create(number: usize) -> Result<Self> {
        let id = format!("bprobe-bench-{number}");
        let folders =
            [".", "/run/runc", "/sys/fs/cgroup"].map(|parent| Path::new(parent).join(&id));
        folders.iter().try_for_each(fs::create_dir_all)?;
        let [root, state, cgroup] = &folders;
        fs::copy("static", root.join("app"))?;
        let mut command = Command::new("chroot");
        command.arg(root).args(["/app", "waits", "1"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn()?;
        // Its first line says that it is inside its root.
        BufReader::new(process.stdout.take().context("no pipe")?).read_line(&mut String::new())?;
        let pid = process.id();
        fs::write(cgroup.join("cgroup.procs"), pid.to_string())?;
        let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
        let start: u64 = stat.split(' ').nth(21).context("no start time")?.parse()?;
        let names = [
            "container-type=container",
            "container-name=app",
            "sandbox-name=bench",
            "sandbox-namespace=bprobe",
        ];
        let saved = json!({
            "init_process_pid": pid,
            "init_process_start": start,
            "created": "2026-01-01T00:00:00Z",
            "config": { "labels": names.map(|name| format!("io.kubernetes.cri.{name}")) },
            "cgroup_paths": { "": cgroup },
        });
        fs::write(state.join("exec.fifo"), "")?;
        fs::write(state.join("state.json"), saved.to_string())?;
        Ok(Self { process, folders })
    }

    fn run(mut self) -> Result<()> {
        ensure!(self.process.wait()?.success(), "a container failed");
        let [root, state, cgroup] = self.folders;
        [root, state].iter().try_for_each(fs::remove_dir_all)?;
        Ok(fs::remove_dir(cgroup)?)
    }
}

/// bprobe holds each exec of runc until it has probed the containers that are there.
fn wait_until_probed() -> Result<()> {
    Ok(Command::new("runc").arg("--version").output().map(drop)?)
}

pub fn run(bench: &Bench) -> Result<()> {
    if !is_installed("runc") {
        skipped("containers", "no runc on PATH");
        return Ok(());
    }
    let first = Container::create(0)?;
    let mut command = Command::new(&bench.bprobe);
    command.args("attach --pod bprobe/bench -x /app hit --count --format json".split(' '));
    let mut bprobe = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let mut messages =
        BufReader::new(bprobe.stderr.take().context("no pipe")?).lines().map_while(Result::ok);
    ensure!(messages.any(|line| line.starts_with("attached")), "bprobe did not attach");
    let relay = std::thread::spawn(move || messages.for_each(|line| eprintln!("{line}")));
    first.run()?;

    let (mut memory, mut files, own) = (Vec::new(), Vec::new(), format!("/proc/{}", bprobe.id()));
    for done in (0..SIZES[1]).step_by(AT_ONCE) {
        let batch: Result<Vec<_>> = (1..=AT_ONCE).map(|n| Container::create(done + n)).collect();
        wait_until_probed()?;
        batch?.into_iter().try_for_each(Container::run)?;
        if SIZES.contains(&(done + AT_ONCE)) {
            // The probes of ended containers are removed just after the first exec is let go.
            (0..2).try_for_each(|_| wait_until_probed())?;
            let status = fs::read_to_string(format!("{own}/status"))?;
            let mut words = status.split_whitespace().skip_while(|word| *word != "VmRSS:");
            memory.push(1024.0 * words.nth(1).context("no resident size")?.parse::<f64>()?);
            files.push(fs::read_dir(format!("{own}/fd"))?.count() as f64);
        }
    }
    kill_process(Pid::from_child(&bprobe), Signal::INT)?;
    let output = String::from_utf8(bprobe.wait_with_output()?.stdout)?;
    drop(relay.join());
    let hits: u64 = answers::bprobe_counts(&output).into_values().sum();
    ensure!(hits == 1 + SIZES[1] as u64, "{hits} hits in {} containers", 1 + SIZES[1]);
    heading("this size", "ten times it");
    row("the memory after 100 containers", Bytes, memory[0], memory[1], Some(1.1));
    row("… and the open files", Events, files[0], files[1], Some(1.1));
    Ok(())
}
