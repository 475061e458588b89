//! The names of the numbers that system calls take.

use probe_common::meaning::{Flag, Meaning, Phrase};
use probe_common::record::Style;
use probe_host::constants::{constant, family};

/// Names of constants. Each is a flag, except that after a mask such as `3:` and up to a `;`, they
/// are the values that those bits can have. Where names share bits, the first is the one to show.
pub(super) type Spelling = &'static str;

pub(super) const OPEN_FLAGS: Spelling = "3: O_RDONLY O_WRONLY O_RDWR ; O_CREAT O_EXCL O_NOCTTY O_TRUNC \
    O_APPEND O_NONBLOCK O_SYNC O_DSYNC O_ASYNC O_DIRECT O_LARGEFILE O_TMPFILE O_DIRECTORY O_NOFOLLOW \
    O_NOATIME O_CLOEXEC O_PATH";
const DESCRIPTOR_FLAGS: Spelling = "O_NONBLOCK O_DIRECT O_CLOEXEC";
const AT_FLAGS: Spelling = "AT_SYMLINK_NOFOLLOW AT_SYMLINK_FOLLOW AT_NO_AUTOMOUNT AT_EMPTY_PATH";
const PROTECTION: Spelling = "PROT_NONE PROT_READ PROT_WRITE PROT_EXEC PROT_GROWSDOWN PROT_GROWSUP";
const MAP_FLAGS: Spelling = "f: MAP_SHARED MAP_PRIVATE MAP_SHARED_VALIDATE ; MAP_FIXED MAP_ANONYMOUS \
    MAP_GROWSDOWN MAP_DENYWRITE MAP_LOCKED MAP_NORESERVE MAP_POPULATE MAP_NONBLOCK MAP_STACK MAP_HUGETLB \
    MAP_SYNC MAP_FIXED_NOREPLACE";
const SOCKET_TYPE: Spelling = "f: SOCK_STREAM SOCK_DGRAM SOCK_RAW SOCK_RDM SOCK_SEQPACKET SOCK_DCCP \
    SOCK_PACKET ; SOCK_NONBLOCK SOCK_CLOEXEC";
const MESSAGE_FLAGS: Spelling = "MSG_OOB MSG_PEEK MSG_DONTROUTE MSG_CTRUNC MSG_TRUNC MSG_DONTWAIT MSG_EOR \
    MSG_WAITALL MSG_CONFIRM MSG_ERRQUEUE MSG_NOSIGNAL MSG_MORE MSG_WAITFORONE MSG_ZEROCOPY MSG_FASTOPEN \
    MSG_CMSG_CLOEXEC";
const CLONE_FLAGS: Spelling = "CLONE_VM CLONE_FS CLONE_FILES CLONE_SIGHAND CLONE_PIDFD CLONE_PTRACE \
    CLONE_VFORK CLONE_PARENT CLONE_THREAD CLONE_NEWNS CLONE_SYSVSEM CLONE_SETTLS CLONE_PARENT_SETTID \
    CLONE_CHILD_CLEARTID CLONE_UNTRACED CLONE_CHILD_SETTID CLONE_NEWCGROUP CLONE_NEWUTS CLONE_NEWIPC \
    CLONE_NEWUSER CLONE_NEWPID CLONE_NEWNET CLONE_IO ff: SIGCHLD";
const FUTEX_OPERATION: Spelling = "7f: FUTEX_WAIT FUTEX_WAKE FUTEX_REQUEUE FUTEX_CMP_REQUEUE FUTEX_WAKE_OP \
    FUTEX_LOCK_PI FUTEX_UNLOCK_PI FUTEX_TRYLOCK_PI FUTEX_WAIT_BITSET FUTEX_WAKE_BITSET \
    FUTEX_WAIT_REQUEUE_PI FUTEX_CMP_REQUEUE_PI ; FUTEX_PRIVATE_FLAG FUTEX_CLOCK_REALTIME";

pub(super) fn style_of(spelling: Spelling) -> Style {
    let (mut flags, mut mask) = (Vec::new(), None);
    for word in spelling.split_whitespace() {
        match constant(word).map(|value| u64::from(value as u32)) {
            Some(value) => {
                let flag = Flag::of_bits(word, value);
                flags.push(Flag { mask: mask.unwrap_or(flag.mask), ..flag });
            }
            None => mask = u64::from_str_radix(word.trim_end_matches(':'), 16).ok(),
        }
    }
    Meaning::Phrase(Phrase::flags(32, flags)).into()
}

/// How to show a call's parameter, if its numbers have names.
pub(super) fn style(call: &str, parameter: &str) -> Option<Style> {
    let one_of = |prefix| Some(Style::Named(family(prefix).into()));
    let is_flags = matches!(parameter, "flags" | "flag");
    Some(style_of(match (call.trim_end_matches("64"), parameter) {
        ("open" | "openat" | "open_by_handle_at", "flags") | (_, "oflag") => OPEN_FLAGS,
        ("pipe2" | "dup3" | "epoll_create1" | "inotify_init1", "flags") => DESCRIPTOR_FLAGS,
        ("unlinkat", _) if is_flags => "AT_REMOVEDIR",
        ("faccessat2", "flags") => "AT_SYMLINK_NOFOLLOW AT_EACCESS AT_EMPTY_PATH",
        ("newfstatat" | "fstatat" | "statx" | "linkat" | "fchownat" | "fchmodat2", _)
        | ("utimensat" | "execveat", _)
            if is_flags =>
        {
            AT_FLAGS
        }
        ("access" | "faccessat" | "faccessat2", "mode") => "F_OK R_OK W_OK X_OK",
        ("renameat2", "flags") => "RENAME_NOREPLACE RENAME_EXCHANGE RENAME_WHITEOUT",
        ("flock", "cmd") => "LOCK_SH LOCK_EX LOCK_NB LOCK_UN",
        (_, "prot") => PROTECTION,
        ("mmap" | "mmap2", "flags") => MAP_FLAGS,
        ("mremap", "flags") => "MREMAP_MAYMOVE MREMAP_FIXED",
        ("msync", "flags") => "MS_ASYNC MS_INVALIDATE MS_SYNC",
        ("socket" | "socketpair", "type") => SOCKET_TYPE,
        ("accept4", "flags") => "SOCK_NONBLOCK SOCK_CLOEXEC",
        ("sendto" | "sendmsg" | "sendmmsg" | "recvfrom" | "recvmsg" | "recvmmsg", "flags") => {
            MESSAGE_FLAGS
        }
        (_, "clone_flags" | "unshare_flags") | ("setns", "flags") => CLONE_FLAGS,
        ("futex" | "futex_time", "op") => FUTEX_OPERATION,
        ("wait4" | "waitid" | "waitpid", "options") => {
            "WNOHANG WUNTRACED WEXITED WCONTINUED WNOWAIT"
        }
        ("getrandom", "flags") => "GRND_NONBLOCK GRND_RANDOM",
        ("setsockopt" | "getsockopt", "level") => return one_of("SOL_"),
        ("socket" | "socketpair", "family") => return one_of("AF_"),
        ("shutdown", "how") => return one_of("SHUT_"),
        ("rt_sigprocmask" | "sigprocmask", "how") => return one_of("SIG_"),
        ("epoll_ctl", "op") => return one_of("EPOLL_CTL_"),
        ("fcntl", "cmd") => {
            "ffffffff: F_DUPFD F_GETFD F_SETFD F_GETFL F_SETFL F_GETLK F_SETLK F_SETLKW F_DUPFD_CLOEXEC"
        }
        (_, "whence") => return one_of("SEEK_"),
        (_, "behavior") => return one_of("MADV_"),
        (_, "which_clock" | "clockid") => return one_of("CLOCK_"),
        (_, "resource") => return one_of("RLIMIT_"),
        ("rseq", "sig") => return None,
        (_, "sig") => return one_of("SIG"),
        ("umask", "mask") => return Some(Meaning::Mode.into()),
        ("ioctl", "cmd" | "arg") => return Some(Meaning::Hex.into()),
        _ => return None,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(call: &str, parameter: &str, number: i32) -> String {
        let Some(Style::Meaning(meaning)) = style(call, parameter) else { panic!("{call}") };
        let Meaning::Phrase(phrase) = &*meaning else { panic!("{call}") };
        phrase.spell(i64::from(number).cast_unsigned())
    }

    #[test]
    fn a_field_of_bits_has_one_name_beside_the_flags() {
        assert_eq!(words("openat", "flags", libc::O_CLOEXEC), "O_RDONLY|O_CLOEXEC");
        assert_eq!(words("open", "flags", libc::O_RDWR | libc::O_TMPFILE), "O_RDWR|O_TMPFILE");
        assert_eq!(words("mmap", "prot", 0), "PROT_NONE");
        assert_eq!(words("futex", "op", 129), "FUTEX_WAKE|FUTEX_PRIVATE_FLAG");
        assert_eq!(
            words("clone", "clone_flags", libc::CLONE_IO | libc::SIGCHLD),
            "CLONE_IO|SIGCHLD"
        );
    }

    #[test]
    fn each_name_is_a_known_constant() {
        let source = include_str!("syscall_flags.rs").split("#[cfg(test)]").next().unwrap();
        let in_quotes = source.split('"').skip(1).step_by(2).flat_map(str::split_whitespace);
        for word in in_quotes.filter(|word| word.starts_with(char::is_uppercase)) {
            assert!(constant(word).is_some() || !family(word).is_empty(), "{word}");
        }
    }
}
