//! The names of JIT code, from perf maps.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{chown, symlink};
use std::path::PathBuf;
use std::time::SystemTime;

use probe_tests::*;

fixture!(JITTED, "jitted", r#"gcc -O0 -g jitted.c -o "$OUT""#, Arch::X86);

/// The fixture as pid 1 of a container with a `/tmp` of its own. The test writes its map.
struct Container {
    process: Process,
    pid: u32,
    map: PathBuf,
    turns: u32,
}

impl Container {
    fn start(t: &Test) -> Self {
        let script = r#"mount -t tmpfs none /tmp && exec "$0" -w"#;
        let mut process = t.spawn(&format!("unshare -mpf --kill-child sh -c '{script}' {JITTED}"));
        process.wait_for("ready");
        let pid: u32 = t.run(&format!("pgrep -P {}", process.pid())).trim().parse().unwrap();
        Self { process, pid, map: format!("/proc/{pid}/root/tmp/perf-1.map").into(), turns: 0 }
    }

    fn append(&self, text: &str) {
        let mut file = fs::File::options().create(true).append(true).open(&self.map).unwrap();
        file.write_all(text.as_bytes()).unwrap();
    }

    fn call(&mut self, t: &Test) {
        self.turns += 1;
        t.run(&format!("kill -USR1 {}", self.pid));
        self.process.wait_for(&format!("called {}", self.turns));
    }

    fn end(self, t: &Test) {
        t.run(&format!("kill {}", self.pid));
        self.process.finish().expect_status(0);
    }
}

/// Makes one call after each change to the map. Gives the names of the inner frames, and all output.
fn names_after(t: &Test, changes: &[&dyn Fn(&Container)]) -> (Vec<String>, Output) {
    let mut container = Container::start(t);
    let run = t.attach(&format!("-x {JITTED} leaf turn --stack -p {}", container.pid));
    let output = run.output_attached(|bprobe| {
        for change in changes {
            change(&container);
            container.call(t);
            bprobe.wait_for(&format!("turn={}", container.turns));
        }
        container.end(t);
    });
    let inner =
        |event: &str| event.lines().nth(2).unwrap().trim().split([' ', '+']).next().map(Into::into);
    (output.stdout.split("turn=").skip(1).filter_map(inner).collect(), output)
}

case!(a_process_that_has_ended_has_its_names, USER.x86_only());
fn a_process_that_has_ended_has_its_names(t: &Test) {
    for unwind in ["dwarf", "fp"] {
        let probe = format!("leaf 'at=inner+2:symbol' '$caller' --stack --unwind {unwind}");
        let trace = t.attach_to(&JITTED, "", &probe).trace();
        let events = trace.events();
        let map = format!("/tmp/perf-{}.map", events[0]["pid"]);
        fs::remove_file(&map).unwrap();
        let [by_frame_pointer, python] = [0, 1].map(|at| functions(&events[at]["ustack"]));
        assert_eq!(by_frame_pointer[..4], ["leaf", "JS:*inner a.js:1", "outer", "main"]);
        // Python's trampoline has no frame pointer, so a walk by those skips its caller.
        let outer = if unwind == "fp" { "" } else { "outer" };
        assert_eq!(python[..4], ["leaf", "py::inner:a.py", outer, "main"]);
        assert_eq!(events[0]["ustack"][1]["module"], map);
        assert_eq!(trace.column("at"), json!(["JS:*inner a.js:1+0x2", "py::inner:a.py+0x2"]));
        assert_eq!(trace.column("caller"), json!(["JS:*inner a.js:1", "py::inner:a.py"]));
    }
}

case!(a_map_in_a_container_is_followed_as_it_changes, USER.x86_only());
fn a_map_in_a_container_is_followed_as_it_changes(t: &Test) {
    let rewritten = format!("0x10000008 0x8 rewritten\n{}", "1 1 filler\n".repeat(20));
    let (names, output) = names_after(
        t,
        &[
            &|it| it.append("10000008 8 first\n"),
            &|it| it.append("10000008 8 sec"),
            &|it| it.append("ond\n"),
            &|it| fs::write(&it.map, &rewritten).unwrap(),
            &|it| it.append("10000008 8 \x1b[2J\n"),
            &|it| {
                fs::File::options().write(true).open(&it.map).unwrap().set_len(1 << 40).unwrap();
                it.append("\n10000008 8 last\n");
            },
        ],
    );
    assert_eq!(names, ["first", "first", "second", "rewritten", r"\u{1b}[2J", "last"], "{output}");
    output.says(&["only its last lines count"]);
}

case!(a_map_that_is_not_the_processs_own_is_left_unread, USER.x86_only());
fn a_map_that_is_not_the_processs_own_is_left_unread(t: &Test) {
    let (names, output) = names_after(
        t,
        &[
            &|it| _ = t.run(&format!("mkfifo {}", quoted(&it.map))),
            &|it| {
                fs::remove_file(&it.map).unwrap();
                fs::write(it.map.with_file_name("other"), "10000008 8 inner\n").unwrap();
                symlink("other", &it.map).unwrap();
            },
            &|it| {
                fs::rename(it.map.with_file_name("other"), &it.map).unwrap();
                chown(&it.map, Some(65534), None).unwrap();
            },
            &|it| {
                chown(&it.map, Some(0), None).unwrap();
                fs::File::open(&it.map).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
            },
            &|it| it.append("\n"),
        ],
    );
    let are_named = Vec::from_iter(names.iter().map(|name| name == "inner"));
    assert_eq!(are_named, [false, false, false, false, true], "{output}");
    output.says(&["not a regular file", "belongs to uid 65534", "older than the process"]);
}

case!(a_table_gets_the_names_that_are_written_after_its_hits, USER.x86_only());
fn a_table_gets_the_names_that_are_written_after_its_hits(t: &Test) {
    let mut container = Container::start(t);
    let run = t.attach(&format!("-x {JITTED} leaf --stack --count -p {}", container.pid));
    let trace = run.trace_attached(|_| {
        (0..20).for_each(|_| container.call(t));
        container.append("10000000 8 outer\n10000008 8 inner\n");
        container.call(t);
        container.end(t);
    });
    let [row] = trace.rows("count")[..] else { panic!("{:?}", trace.rows("count")) };
    assert_eq!(functions(&row["ustack"])[..4], ["leaf", "inner", "outer", "main"]);
    assert_eq!(row["count"], 21);
}
