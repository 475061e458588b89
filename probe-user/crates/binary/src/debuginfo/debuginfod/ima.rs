//! Checking the IMA signature that a server passes on from a file's RPM package.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use probe_host::sys::mapping::map_for_good;
use ureq::tls::Certificate;
use webpki::{ALL_VERIFICATION_ALGS, EndEntityCert};

/// Where Fedora and RHEL install their certificates.
const DEFAULT_CERT_PATH: &str = "/etc/keys/ima";

/// Succeeds if the key of a trusted certificate has signed the file. The header is in hex.
pub(super) fn verify(file: &Path, header: Option<&[u8]>) -> Result<(), String> {
    let header = hex::decode(header.ok_or("it came without a signature")?).unwrap_or_default();
    // The kernel's `signature_v2_hdr`: type, version, hash algorithm, key id and length.
    let [3, 2, _, _, _, _, _, _, _, signature @ ..] = &header[..] else {
        return Err("its signature is not of IMA's version 2".into());
    };
    let content = File::open(file).and_then(|file| map_for_good(&file));
    let content = content.map_err(|cause| format!("it can't be read: {cause}"))?;
    let has_signed = |path: PathBuf| {
        let bytes = fs::read(path).unwrap_or_default();
        let certificate = Certificate::from_pem(&bytes).unwrap_or(Certificate::from_der(&bytes));
        EndEntityCert::try_from(&certificate.der().into()).is_ok_and(|signer| {
            let mut algorithms = ALL_VERIFICATION_ALGS.iter();
            algorithms.any(|it| signer.verify_signature(*it, content, signature).is_ok())
        })
    };
    let folders = std::env::var_os("DEBUGINFOD_IMA_CERT_PATH").unwrap_or(DEFAULT_CERT_PATH.into());
    let entries = std::env::split_paths(&folders).flat_map(fs::read_dir).flatten().flatten();
    if entries.map(|entry| entry.path()).filter(|path| path.is_file()).any(has_signed) {
        return Ok(());
    }
    Err(format!(
        "no certificate in {} has signed it; DEBUGINFOD_IMA_CERT_PATH names those folders",
        folders.display()
    ))
}
