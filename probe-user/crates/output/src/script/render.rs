//! The values that only user space can turn into text.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;

use jiff::Timestamp;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use jiff::tz::TimeZone;
use probe_common::Status;
use probe_common::script::Rendering;
use probe_host::sys::{cgroups, signal, users};

use super::datum::{Datum, separated};

pub struct Renderer {
    zone: TimeZone,
    realtime_offset: i64,
    users: HashMap<u64, Option<String>>,
    cgroups: HashMap<u64, Option<String>>,
}

impl Renderer {
    /// `realtime_offset` is what turns CLOCK_MONOTONIC into nanoseconds since the epoch.
    pub fn new(zone: TimeZone, realtime_offset: i64) -> Self {
        Self { zone, realtime_offset, users: HashMap::new(), cgroups: HashMap::new() }
    }

    pub(super) fn render(&mut self, rendering: &Rendering, own: &[u8]) -> Datum {
        self.read(rendering, own).unwrap_or(Datum::Absent(Status::Fault))
    }

    /// `None` where bytes are missing.
    fn read(&mut self, rendering: &Rendering, own: &[u8]) -> Option<Datum> {
        let number = own.first_chunk().copied().map(u64::from_le_bytes);
        let rest = own.get(8..).unwrap_or_default();
        let text = match rendering {
            Rendering::Inet => match number? {
                4 => Some(IpAddr::from(*rest.first_chunk::<4>()?).to_string()),
                16 => Some(IpAddr::from(*rest.first_chunk::<16>()?).to_string()),
                _ => None,
            },
            Rendering::MacAddress => {
                Some(separated(own.get(..6)?.iter().map(|byte| format!("{byte:02X}")), ":"))
            }
            Rendering::Buffer { size } => {
                let (length, size) = (number?, u64::from(*size));
                let kept = rest.get(..length.min(size) as usize)?;
                return Some(Datum::Buffer(kept.to_vec()).cut_if(length > size));
            }
            Rendering::Verbatim { text } => return Some(Datum::Own(text.clone())),
            Rendering::Time { format } => {
                let time = self.time(format, number?);
                return Some(time.map_or(Datum::Absent(Status::Undefined), Datum::Own));
            }
            Rendering::ErrorText => Some(error_text(number? as i32)),
            Rendering::SyscallName => {
                let (number, known) = (number?, syscalls::Sysno::new(number? as usize));
                Some(known.map_or_else(|| number.cast_signed().to_string(), |it| it.name().into()))
            }
            Rendering::SignalName => {
                Some(signal::description(number? as i32).unwrap_or(number?.to_string()))
            }
            Rendering::UserName => {
                let name = self.users.entry(number?).or_insert_with_key(|uid| user_name(*uid));
                Some(name.clone().unwrap_or(number?.to_string()))
            }
            Rendering::CgroupPath => {
                let path = self.cgroups.entry(number?).or_insert_with_key(|id| cgroup_path(*id));
                Some(path.clone().unwrap_or(number?.to_string()))
            }
        };
        Some(text.map_or(Datum::Absent(Status::Undefined), Datum::Text))
    }

    fn time(&self, format: &str, monotonic: u64) -> Option<String> {
        let since_epoch = i128::from(self.realtime_offset) + i128::from(monotonic);
        let time =
            Timestamp::from_nanosecond(since_epoch).ok()?.to_zoned_datetime(self.zone.clone());
        let format = separated(format.split("%%").map(|part| part.replace("%f", "%6f")), "%%");
        let config = Config::new().custom(PosixCustom::new()).lenient(true);
        BrokenDownTime::from(&time).to_string_with_config(&config, &format).ok()
    }
}

fn error_text(number: i32) -> String {
    let text = io::Error::from_raw_os_error(number).to_string();
    text.split(" (os error").next().unwrap_or_default().to_owned()
}

fn user_name(uid: u64) -> Option<String> {
    users::name_of(uid.try_into().ok()?)
}

fn cgroup_path(id: u64) -> Option<String> {
    cgroups::path_of(id).map(|path| format!("unified:/{}", path.display()))
}
