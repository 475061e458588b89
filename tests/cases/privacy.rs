//! Who can read the files that bprobe writes.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use probe_tests::*;

use crate::samples::DEPOT;

fn mode(t: &Test, name: &str) -> u32 {
    t.file(name).metadata().unwrap().mode() & 0o777
}

fn set_mode(t: &Test, name: &str, mode: u32) {
    fs::set_permissions(t.file(name), fs::Permissions::from_mode(mode)).unwrap();
}

fn record<'a>(t: &'a Test, file: &str) -> Run<'a> {
    t.bprobe(&format!("attach -x {DEPOT} stamp -o {file}")).command(&DEPOT.to_string())
}

case!(output_files_are_private, USER);
fn output_files_are_private(t: &Test) {
    fs::write(t.file("old.jsonl"), "old").unwrap();
    set_mode(t, "old.jsonl", 0o666);
    record(t, "new.jsonl").env("BPROBE_CACHE", "cache").output();
    record(t, "old.jsonl").output();
    t.bprobe("report old.jsonl -o report.txt").output();
    for name in ["new.jsonl", "old.jsonl", "report.txt"] {
        assert_eq!(mode(t, name), 0o600, "{name}");
    }
    assert_eq!(t.run("find cache -perm /077"), "");
}

case!(streams_keep_their_mode, USER);
fn streams_keep_their_mode(t: &Test) {
    t.run("mkfifo -m 644 fifo");
    let reader = t.spawn("cat fifo");
    record(t, "fifo").output();
    assert!(reader.finish().stdout.contains("stamp"));
    record(t, "/dev/stdout").under(r#"sh -c 'umask 22; exec "$@" >shown' sh"#).output();
    assert_eq!([mode(t, "fifo"), mode(t, "shown")], [0o644; 2]);
}

case!(a_file_goes_to_the_sudo_user_and_to_no_other, USER);
fn a_file_goes_to_the_sudo_user_and_to_no_other(t: &Test) {
    t.run("mkdir -m 1777 shared");
    t.run("mkdir -m 755 roots");
    for (name, owner) in [("shared/trace", 1234), ("roots/trace", 0)] {
        record(t, name).env("SUDO_UID", "1234").env("SUDO_GID", "1234").output();
        assert_eq!(t.file(name).metadata().unwrap().uid(), owner);
    }
    record(t, "shared/trace").env("SUDO_UID", "1234").output();
    chown(t.file("shared/trace"), Some(4321), None).unwrap();
    record(t, "shared/trace").status(1).output().says(&["belongs to user 4321"]);
}
