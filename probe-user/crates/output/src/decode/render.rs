//! The values that only user space can turn into text.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;

use jiff::Timestamp;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use jiff::tz::TimeZone;
use probe_common::Status;
use probe_common::arch::Arch;
use probe_common::script::{ContainerPart, Rendering};
use probe_host::containers::NameLookup;
use probe_host::sys::{cgroups, signal, users};

use super::numbers::u64_at;
use super::sockets;
use crate::value::Value;

pub struct Renderer {
    zone: TimeZone,
    realtime_offset: i64,
    users: HashMap<u64, Option<String>>,
    cgroups: HashMap<u64, Option<String>>,
    containers: NameLookup,
}

impl Renderer {
    /// `realtime_offset` is what turns CLOCK_MONOTONIC into nanoseconds since the epoch.
    pub fn new(zone: TimeZone, realtime_offset: i64) -> Self {
        let (users, cgroups, containers) = Default::default();
        Self { zone, realtime_offset, users, cgroups, containers }
    }

    /// `None` where bytes are missing.
    pub(super) fn render<'r>(
        &mut self,
        rendering: &'r Rendering,
        own: &'r [u8],
    ) -> Option<Value<'r>> {
        let number = u64_at(own, 0);
        let rest = own.get(8..).unwrap_or_default();
        let word = |name: String| Value::Word(name.into());
        let text_or_number =
            |text: Option<String>| Some(Value::Text(text.unwrap_or(number?.to_string()).into()));
        Some(match rendering {
            Rendering::Inet => match number? {
                4 => word(IpAddr::from(*rest.first_chunk::<4>()?).to_string()),
                16 => word(IpAddr::from(*rest.first_chunk::<16>()?).to_string()),
                _ => Value::Absent(Status::Undefined),
            },
            Rendering::MacAddress => {
                word(own.first_chunk::<6>()?.map(|byte| format!("{byte:02X}")).join(":"))
            }
            Rendering::SocketAddress => word(sockets::socket_address(own)?),
            Rendering::Endpoints => word(sockets::endpoints(own)?),
            Rendering::OpenFile => word(sockets::open_file(own)?),
            Rendering::Verbatim { text } => Value::Verbatim(text.into()),
            Rendering::Time { format } => match self.time(format, number?) {
                Some(time) => Value::Verbatim(time.into()),
                None => Value::Absent(Status::Undefined),
            },
            Rendering::ErrorText => Value::Text(error_text(number? as i32).into()),
            Rendering::SyscallName => {
                let is_compat = number? >> 32 == Rendering::COMPAT_CALL >> 32;
                let number = number? - if is_compat { Rendering::COMPAT_CALL } else { 0 };
                match Arch::HOST.syscall_name(number, is_compat) {
                    Some(name) => Value::Word(name.into()),
                    None => word(number.cast_signed().to_string()),
                }
            }
            Rendering::SignalName => text_or_number(signal::description(number? as i32))?,
            Rendering::UserName => {
                let name = self.users.entry(number?).or_insert_with_key(|uid| user_name(*uid));
                text_or_number(name.clone())?
            }
            Rendering::ProcessName => match std::fs::read(format!("/proc/{}/comm", number?)) {
                Ok(line) => Value::string(line.strip_suffix(b"\n").unwrap_or(&line)).detached(),
                Err(_) => Value::Absent(Status::Undefined),
            },
            Rendering::CgroupPath => {
                let path = self.cgroups.entry(number?).or_insert_with_key(|id| cgroup_path(*id));
                text_or_number(path.clone())?
            }
            Rendering::Container(part) => {
                let name = self.containers.of_cgroup(number?).and_then(|names| match part {
                    ContainerPart::Name => Some(names.container.clone()),
                    ContainerPart::Pod => names.pod.clone(),
                    ContainerPart::Namespace => names.namespace.clone(),
                });
                name.map_or(Value::Absent(Status::Undefined), |name| Value::Text(name.into()))
            }
        })
    }

    fn time(&self, format: &str, monotonic: u64) -> Option<String> {
        let since_epoch = i128::from(self.realtime_offset) + i128::from(monotonic);
        let time =
            Timestamp::from_nanosecond(since_epoch).ok()?.to_zoned_datetime(self.zone.clone());
        let format =
            Vec::from_iter(format.split("%%").map(|part| part.replace("%f", "%6f"))).join("%%");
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
