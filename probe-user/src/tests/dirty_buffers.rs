//! No record or key may depend on what a handler's buffers and locals held before the hit.

use std::process::Command;

use jiff::tz::TimeZone;
use probe_common::Status;
use probe_common::arch::Register;
use probe_common::eval::{COMM_SIZE, Evaluator, Machine, ThreadState, padded_comm};
use probe_common::plan::{AnchorId, Context, Plan, Side, Snapshot, Space, TableId};
use probe_common::record::{Header, Purpose};
use probe_compiler::compile::{CompileOptions, compile};
use probe_compiler::places::{TargetOptions, Targets};
use probe_host::notice::NoticeSink;
use probe_output::{Decoder, Renderer};
use probe_testing::random_plans::{dirtied, noise, random_plan};
use probe_testing::records::FakeSymbolizer;
use probe_testing::seeded;
use proptest::prelude::*;

use super::scripts::{any_script, plan_of};

/// Has a value for everything. Strings are short, and some reads fail.
struct Anything(u64);

impl Machine for Anything {
    fn register(&self, register: Register) -> Result<u64, Status> {
        let any = noise((self.0, register as u8));
        Ok(if any.is_multiple_of(3) { any % 7 } else { any >> 20 })
    }

    fn context(&self, context: Context) -> Result<u64, Status> {
        Ok(noise((self.0, context)) >> (34 + self.0 % 2 * 27))
    }

    fn anchor(&self, _: AnchorId) -> Result<u64, Status> {
        Ok(0x1000)
    }

    fn read(&self, _: Space, address: u64, into: &mut [u8]) -> Result<(), Status> {
        for (distance, byte) in (0..).zip(into) {
            let at = address.wrapping_add(distance);
            if noise((self.0, at / 64)).is_multiple_of(6) {
                return Err(Status::Fault);
            }
            *byte = [0, b'a', b'b', b'a', b'c'][noise((self.0, at)) as usize % 5];
        }
        Ok(())
    }

    fn comm(&self) -> Result<[u8; COMM_SIZE], Status> {
        Ok(padded_comm(b"ab"))
    }

    fn stack(&self, _: Side) -> Result<&[u64], Status> {
        [Err(Status::Fault), Ok(&[0x100, 0x300][..]), Ok(&[0x100][..])][self.0 as usize % 3]
    }

    fn user_state(&self) -> Result<ThreadState<'_>, Status> {
        Ok(ThreadState { registers: [0x100, 0x1000, 0, 0], stack: &[1; 16] })
    }
}

/// What several hits at each site send, and leave in the tables.
fn outcome(plan: &Plan, hits: std::ops::Range<u64>) -> (Vec<Vec<u8>>, Vec<Snapshot>) {
    let (mut evaluator, mut records) = (Evaluator::new(plan), Vec::new());
    for hit in hits {
        for site in &plan.sites {
            evaluator.run(site, &Anything(hit), &mut |record| records.push(record.to_vec()));
        }
    }
    (records, (0..plan.tables.len()).map(|id| evaluator.read(TableId::new(id))).collect())
}

/// All that the output reads of a record.
fn decoded(plan: &Plan, tables: &[Snapshot], record: &[u8]) -> String {
    let layout = &plan.layouts[u32::from_le_bytes(*record.first_chunk().unwrap()) as usize];
    let symbolizer = &mut FakeSymbolizer;
    let mut decoder = Decoder::new(plan, &[], symbolizer, Renderer::new(TimeZone::UTC, 0));
    let (header, inputs) = match &layout.purpose {
        Purpose::Sample { values } => (Header::SIZE, &values[..]),
        Purpose::Event => (Header::SIZE, &[][..]),
        _ => (0, &[][..]),
    };
    let slots = layout.fields.iter().map(|field| &field.slot).chain(inputs.iter().flatten());
    let values = decoder.values(slots, record, &mut |table| Ok(tables[table.index()].clone()));
    format!("{:?} {:?}", &record[..header as usize], values.unwrap())
}

/// Returns how many records and rows it compared.
fn check(plan: &Plan, what: &str) -> usize {
    let [clean, dirty] = [plan, &dirtied(plan, 1)].map(|plan| {
        let (records, mut tables) = outcome(plan, 0..12);
        tables.iter_mut().for_each(|table| table.rows.sort());
        (Vec::from_iter(records.iter().map(|record| decoded(plan, &tables, record))), tables)
    });
    assert_eq!(clean.0, dirty.0, "the records of {what}");
    assert_eq!(clean.1, dirty.1, "the tables of {what}");
    clean.0.len() + clean.1.iter().map(|table| table.rows.len()).sum::<usize>()
}

#[test]
fn random_handlers_send_the_same_bytes() {
    for seed in 0..20 {
        let plan = random_plan(seed, 0x1000, true);
        let [clean, dirty] =
            [&plan, &dirtied(&plan, seed)].map(|plan| outcome(plan, seed..seed + 2));
        assert!(clean == dirty, "seed {seed}");
    }
}

const PROGRAM: &str = "
    struct item { char tag; long size; char name[6]; short parts[3]; unsigned flag : 3;
        const char *text; struct item *next; void (*done)(void); union { int a; char b; }; };
    struct pair { char c; long n; };
    __attribute__((noipa)) long take(struct item *p, const char *s, int n, struct pair v)
    { return p->size + *s + n + v.c + v.n; }
    int main(void) { struct item i = {0}; return take(&i, i.name, 1, (struct pair){1, 2}); }";

const VALUES: &str = r#"n s v *p p->name p->parts p->flag p->text p->done *p->next p->next->text
    p->parts[n] p->name:bytes p->parts:string s[0..n] s[0..n]:bytes s[0..n]:string p[0..n] n?s:p->name
    strlen(s) strlen(p->name) contains(s,"ab") s=="a" s==p->text p->name=="ab" ntop(p->a) $comm
    $caller $probe 8/n"#;

#[test]
fn requests_give_the_same_records_and_keys() {
    let folder = tempfile::tempdir().unwrap();
    let [source, program] = ["take.c", "take"].map(|name| folder.path().join(name));
    std::fs::write(&source, PROGRAM).unwrap();
    let built = Command::new("gcc").args(["-O2", "-g", "-o"]).args([&program, &source]).status();
    assert!(built.unwrap().success());
    let options =
        TargetOptions { binary: Some(program.display().to_string()), ..TargetOptions::default() };
    let targets = Targets::new(options, &[], NoticeSink(drop)).unwrap();
    for value in VALUES.split_whitespace() {
        let saved = format!("@entry({value})");
        let mut requests = vec![
            vec!["take", value, "--stack"],
            vec!["take", "--by", value],
            vec!["take", "--by", value, "--stack", "--unwind", "fp", "--hist", "n"],
            vec!["take", "--by", value, "--stack"],
        ];
        if !value.contains(['$', ':']) && !value.contains("..") {
            requests.extend([vec!["take%return", &saved], vec!["take%return", "--by", &saved]]);
        }
        for words in requests {
            let what = words.join(" ");
            let arguments =
                ["attach", "--max-string", "24", "--max-array", "3"].into_iter().chain(words);
            let request = crate::cli::request_of(arguments);
            let compiled = compile(&request, &targets, CompileOptions::default());
            let plan = compiled.unwrap_or_else(|error| panic!("{what}: {}", error.message())).plan;
            assert!(check(&plan, &what) > 0, "{what} gave nothing to compare");
        }
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn scripts_give_the_same_records_and_keys(text in any_script()) {
        if let Ok(plan) = plan_of(text.clone()) {
            check(&plan, &text);
        }
    }
}
