//! From bytes to both formats.

mod events;
mod pictures;
mod tables;

use super::text::{Clock, Text};
use super::{Printer, Screen};

fn text_printer(screen: Screen) -> Text {
    Text::new(screen, Clock::new(jiff::tz::TimeZone::UTC, 0))
}

fn printed(mut printer: impl Printer, print: impl Fn(&mut dyn Printer, &mut Vec<u8>)) -> String {
    let mut out = Vec::new();
    print(&mut printer, &mut out);
    String::from_utf8(out).unwrap()
}
