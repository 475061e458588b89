//! Looking up hosts and users from a statically linked binary.
#![allow(unsafe_code)]

/// A static binary would load this machine's NSS (name service switch) plug-ins, and with them a
/// second C library of another version. So it keeps to the sources that are built in.
#[cfg(target_env = "gnu")]
pub fn avoid_plug_ins() {
    use libc::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
    }
    // SAFETY: the first call only reads, and the others get whole C strings.
    unsafe {
        let has_dynamic_loader = libc::getauxval(libc::AT_BASE) != 0;
        if !has_dynamic_loader {
            __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr());
            __nss_configure_lookup(c"passwd".as_ptr(), c"files".as_ptr());
        }
    }
}

/// Only glibc has plug-ins.
#[cfg(not(target_env = "gnu"))]
pub fn avoid_plug_ins() {}
