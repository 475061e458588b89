//! The examples that each `--help` opens with. Three spaces or more set off a comment.

pub(super) const BPROBE: &str = "\
Examples:
  bprobe attach tcp_sendmsg 'sk->sk_state' size       values from a kernel function
  bprobe attach tcp_sendmsg --stack -d 10s -o a.svg   who calls it, as a flame graph
  bprobe attach vfs_read --latency --by comm          how long it takes
  bprobe attach -x ./app parse.c:212 len -- ./app     a local variable of a program
  bprobe run opensnoop                                a ready tool
  bprobe doctor                                       what this machine lacks, and the fix";

pub(super) const ATTACH: &str = "\
Examples:
  bprobe attach tcp_sendmsg 'sk->sk_state' size       values from a kernel function
  bprobe attach tcp_sendmsg --stack                   who calls it
  bprobe attach tcp_sendmsg --hist size --by comm     a histogram, kept in the kernel
  bprobe attach vfs_read%return --if '$retval < 0'    the calls that fail
  bprobe attach -x ./app parse.c:212 len -- ./app     a local variable of a program
  bprobe attach python:gc__start -p 4242              a marker of a running process";

pub(super) const RUN: &str = "\
Examples:
  bprobe run -e 'kprobe:tcp_sendmsg { @[comm, sk->sk_state] = hist(size); }'
  bprobe run -e 'uprobe:./app:\"parse.c:212\" { printf(\"%s\\n\", req->path); }' -- ./app
  bprobe run latency.bt 100 -- --verbose     a file, with $1 and a named parameter
  bprobe run opensnoop                       a tool of the library; --list shows them all";

pub(super) const ADD: &str = "\
Examples:
  bprobe add tcp_sendmsg 'sk->sk_state' size      for `perf record -e bprobe:tcp_sendmsg`
  bprobe add --name sent tcp_sendmsg%return       the event bprobe:sent, with the result";

pub(super) const DEL: &str = "\
Examples:
  bprobe del tcp_sendmsg     one event
  bprobe del '*'             all that `add` made";

pub(super) const EXPLAIN: &str = "\
Examples:
  bprobe explain tcp_sendmsg 'sk->sk_state'            where the value lives
  bprobe explain -x ./app parse.c:212 --disasm         the machine code around each site
  bprobe explain tcp_sendmsg size --emit tracefs       the line for kprobe_events";

pub(super) const LIST: &str = "\
Examples:
  bprobe list 'tcp_*'              kernel functions
  bprobe list 'sched:*'            tracepoints
  bprobe list -x libc '*alloc'     a library's functions and markers";

pub(super) const LINES: &str = "\
Examples:
  bprobe lines tcp_sendmsg -s linux          a kernel function, with the source in ./linux
  bprobe lines -x ./app parse.c:200-220      a part of a program's file";

pub(super) const VARS: &str = "\
Examples:
  bprobe vars tcp_sendmsg                a kernel function's parameters
  bprobe vars -x ./app parse.c:212       what can be read at a line";

pub(super) const TYPE: &str = "\
Examples:
  bprobe type sock_common           a struct of the kernel
  bprobe type -x ./app request      one of a program";

pub(super) const REPORT: &str = "\
Examples:
  bprobe attach tcp_sendmsg size --stack -o send.jsonl    make a recording
  bprobe report send.jsonl --sort comm,size               a tree of its events
  bprobe report send.jsonl -o send.svg                    a flame graph of its stacks
  bprobe report *.jsonl --sum size --by host              a table over several machines
  bprobe report send.jsonl --if 'size > 999' -o big.csv   some events for a spreadsheet";

pub(super) const CACHE: &str = "\
Examples:
  bprobe cache add /usr/bin/python3     index it now, and find its markers without -x
  bprobe cache list                     what the cache holds";

pub(super) const DOCTOR: &str = "\
Examples:
  bprobe doctor                   run it with sudo, and it can tell more
  bprobe doctor --format json     one record for each check";

pub(super) const COMPLETIONS: &str = "\
Examples:
  bprobe completions bash     save it as ~/.local/share/bash-completion/completions/bprobe
  bprobe completions zsh      save it as _bprobe, in a folder of $fpath
  bprobe completions fish     save it as ~/.config/fish/completions/bprobe.fish";

pub(super) const MAN_PAGES: &str = "\
Examples:
  bprobe man-pages /usr/local/share/man/man1     then `man bprobe-attach`";
