//! What one of the kernel's numbers means, by its type or by its name.

use probe_binary::types::{Kind, Type};
use probe_common::meaning::{Meaning, Phrase};
use probe_common::plan::Space;
use probe_common::record::Style;
use probe_host::constants::family;

use super::syscall_flags::{OPEN_FLAGS, style_of};
use crate::values::{Form, Lowerer, Operand};

const SIGNALS: [&str; 7] =
    ["sig", "signr", "signo", "signum", "si_signo", "exit_signal", "pdeath_signal"];
/// A `__be32` with one of these in its name is an address, and not a sequence number or the like.
const ADDRESS_WORDS: [&str; 7] = ["addr", "dst", "src", "gw", "gateway", "nexthop", "ifa_"];
/// The structs and functions whose `flags` are those of `open`.
const OPENERS: [&str; 7] = [
    "open_how",
    "do_sys_open",
    "filp_open",
    "file_open_name",
    "file_open_root",
    "dentry_open",
    "alloc_empty_file",
];

pub(in crate::values) fn is_big_endian(ty: &Type) -> bool {
    matches!(ty.name(), Some("__be16" | "__be32" | "__be64"))
}

impl Lowerer<'_> {
    /// `owner` is the struct or the function that has the value, and `name` what it is called there.
    /// Either may be empty. Scripts print bare numbers, as bpftrace does.
    pub(in crate::values) fn with_meaning(
        &self,
        operand: Operand,
        owner: &str,
        name: &str,
    ) -> Operand {
        let &Kind::Int { size: size @ 2..=8, signed, .. } = operand.ty.kind() else {
            return operand;
        };
        let is_open = match &operand.form {
            Form::Styled(Style::Errno) => !signed,
            form => *form == Form::Plain,
        };
        if !is_open || operand.space == Space::User || !self.follows_c() {
            return operand;
        }
        let flags = |flags: Vec<_>| {
            (!flags.is_empty()).then(|| Meaning::Phrase(Phrase::flags(size * 8, flags)).into())
        };
        let style: Option<Style> = match (operand.ty.name().unwrap_or_default(), owner, name) {
            ("__be32", ..) if ADDRESS_WORDS.iter().any(|word| name.contains(word)) => {
                Some(Meaning::Ipv4.into())
            }
            _ if is_big_endian(&operand.ty) => Some(Meaning::BigEndian.into()),
            ("dev_t", ..) => Some(Meaning::Device.into()),
            ("umode_t", ..) => Some(Meaning::Mode.into()),
            ("gfp_t", ..) => flags(self.gfp_flags().to_vec()),
            ("fmode_t", ..) => flags(self.kernel_flags("FMODE_")),
            ("vm_flags_t", ..) | (_, "vm_area_struct", "vm_flags") => {
                flags(self.kernel_flags("VM_"))
            }
            (_, "task_struct", "__state" | "state") => flags(self.kernel_flags("TASK_")),
            (_, "task_struct", "flags") => flags(self.kernel_flags("PF_")),
            (_, "file", "f_flags") | (_, _, "open_flag") => Some(style_of(OPEN_FLAGS)),
            (_, _, "flags") if OPENERS.contains(&owner) => Some(style_of(OPEN_FLAGS)),
            (_, _, "cap") if owner.contains("capable") => Some(Style::Named(family("CAP_").into())),
            _ if signed && SIGNALS.contains(&name) => Some(Style::Named(family("SIG").into())),
            _ => None,
        };
        match style {
            Some(style) => operand.in_form(Form::Styled(style)),
            None => operand,
        }
    }
}
