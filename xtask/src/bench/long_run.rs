//! bprobe's memory while many short processes come and go under COMMAND.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::measure::{Bench, Contender};
use super::scaling::FLAT;
use super::table::Unit::Bytes;
use super::table::row;

const TABLES: [&str; 2] = ["--stack --count", "--by $pid --max-keys 1000"];

/// Each size runs once, since it takes long and memory varies little.
pub fn run(bench: &Bench) -> Result<()> {
    for table in TABLES {
        let [short, long] = [10_000, 100_000].map(|processes: u64| {
            let each = format!("seq {processes} | xargs -I N ./steps-1 hits 1");
            let attach = format!("bprobe attach --format json -x ./steps-1 hit {table}");
            bench.run(&Contender::new(format!("{attach} -- sh -c '{each}'"), move |text| {
                let summary: Value = serde_json::from_str(text.lines().last().unwrap_or_default())?;
                ensure!(summary["hits"] == processes, "{summary}");
                Ok(())
            }))
        });
        let work = format!("10,000 processes with `{table}`");
        row(&work, Bytes, short?.peak_bytes, long?.peak_bytes, Some(FLAT));
    }
    Ok(())
}
