//! Small handlers with known outcomes.

use super::*;
use crate::Status;
use crate::arch::Register;
use crate::plan::*;

const TABLE: TableId = TableId(0);
const DI: Expr = Expr::Register(Register::Di);

fn plan(tables: Vec<Table>, make: impl FnOnce(&mut HandlerBuilder) -> Vec<Stmt>) -> Plan {
    let mut builder = HandlerBuilder::default();
    let body = make(&mut builder);
    let (handler, constants) = builder.finish(body);
    let (trigger, scoping) = (Trigger::Begin, Scoping::Everyone);
    let site = Site { trigger, handler: HandlerId(0), constants, owner: 0, scoping };
    Plan { sites: vec![site], handlers: vec![handler], tables, ..Plan::default() }
}

fn hit(evaluator: &mut Evaluator<'_>, di: u64) -> Vec<u8> {
    let machine = MemoryMachine {
        registers: [(Register::Di, di)].into(),
        memory: vec![(Space::User, 0x1000, b"hi\0unending".to_vec())],
        ..MemoryMachine::default()
    };
    let mut sent = Vec::new();
    evaluator.run(&evaluator.plan.sites[0], &machine, &mut |record| sent.extend(record));
    sent
}

fn counting(evicts: bool, rotates: bool) -> Plan {
    let (name, max_cells) = ("counts".to_owned(), Vec::new());
    let table = Table { name, key_size: 8, cells: 1, max_cells, max_keys: 2, evicts, rotates };
    plan(vec![table], |builder| {
        let key = builder.buffer(8);
        let updates = vec![Update { cell: Expr::Const(0), fold: Fold::Add, value: Expr::Const(1) }];
        vec![
            key.poke(0, Width::W64, DI),
            Stmt::Accumulate { table: TABLE, key: Some(key.buffer), updates },
        ]
    })
}

fn counts(snapshot: &Snapshot) -> Vec<(u8, u64)> {
    snapshot.rows.iter().map(|(key, cells)| (key[0], cells[0])).collect()
}

#[test]
fn a_string_is_copied_cut_or_absent() {
    let plan = plan(Vec::new(), |builder| {
        let (record, status) = (builder.buffer(8), builder.local());
        let (to, address) = (record.part(1, 5), DI.unary(UnaryOp::NonNull));
        vec![
            Stmt::Clear(record.buffer),
            Stmt::Try {
                what: "text".into(),
                body: vec![Stmt::ReadString { to, space: Space::Either, address, length: None }],
                status: Some(status),
                absent: vec![record.poke(0, Width::W8, Expr::Local(status))],
            },
            Stmt::Emit { record: record.buffer, length: Some(Expr::Const(6)) },
        ]
    });
    let mut evaluator = Evaluator::new(&plan);
    assert_eq!(hit(&mut evaluator, 0x1000), b"\0hi\0\0\0");
    assert_eq!(hit(&mut evaluator, 0x1003), b"\0unen\0");
    assert_eq!(hit(&mut evaluator, 0)[0], Status::Null.code());
    assert_eq!(hit(&mut evaluator, 0x1009)[0], Status::Fault.code());
}

#[test]
fn loops_stop_at_their_limit_and_a_bad_index_ends_the_handler() {
    let plan = plan(Vec::new(), |builder| {
        let (record, counter) = (builder.buffer(8), builder.local());
        let turn = Expr::Local(counter);
        let body = vec![
            Stmt::when(turn.clone().with_const(BinaryOp::Eq, 1), vec![Stmt::Continue]),
            Stmt::Poke(record.indexed(0, turn.clone()), Width::W8, turn.plus(10)),
        ];
        vec![
            Stmt::Clear(record.buffer),
            Stmt::Loop { counter, count: DI, limit: 4, is_elastic: false, body },
            Stmt::Check(Expr::Peek(record.indexed(0, DI), Width::W8)),
            Stmt::Emit { record: record.buffer, length: None },
        ]
    });
    let mut evaluator = Evaluator::new(&plan);
    assert_eq!(hit(&mut evaluator, 3), [10, 0, 12, 0, 0, 0, 0, 0]);
    assert_eq!(hit(&mut evaluator, 7), [10, 0, 12, 13, 0, 0, 0, 0]);
    assert_eq!(hit(&mut evaluator, u64::MAX), []);
}

#[test]
fn a_full_table_drops_new_keys_or_evicts_the_least_used() {
    for (evicts, rows, dropped) in [(false, [(1, 2), (2, 1)], 1), (true, [(1, 2), (3, 1)], 0)] {
        let plan = counting(evicts, false);
        let mut evaluator = Evaluator::new(&plan);
        for key in [1, 2, 1, 3] {
            hit(&mut evaluator, key);
        }
        let snapshot = evaluator.take(TABLE, crate::plan::Reset::Empty);
        assert_eq!((counts(&snapshot), snapshot.dropped), (rows.to_vec(), dropped));
        assert_eq!(evaluator.read(TABLE), Snapshot::default());
    }
}

#[test]
fn hits_after_a_rotation_go_to_the_next_interval() {
    let plan = counting(false, true);
    let mut evaluator = Evaluator::new(&plan);
    hit(&mut evaluator, 1);
    evaluator.rotate(&[TableId(0)]);
    hit(&mut evaluator, 2);
    assert_eq!(counts(&evaluator.take(TABLE, crate::plan::Reset::Empty)), [(1, 1)]);
    evaluator.rotate(&[TableId(0)]);
    assert_eq!(counts(&evaluator.take(TABLE, crate::plan::Reset::Empty)), [(2, 1)]);
}

#[test]
fn rows_are_stored_found_visited_and_deleted() {
    let plan = plan(counting(false, false).tables, |builder| {
        let (key, value, found) = (builder.buffer(8), builder.buffer(8), builder.local());
        let emit = Stmt::Emit { record: value.buffer, length: Some(Expr::Const(1)) };
        let (table, named) = (TABLE, Some(key.buffer));
        vec![
            key.poke(0, Width::W64, DI),
            value.poke(0, Width::W64, DI.plus(100)),
            Stmt::Lookup { table, key: named, value: None, found },
            Stmt::If {
                condition: Expr::Local(found),
                then: vec![Stmt::Delete { table, key: key.buffer, found: None }],
                otherwise: vec![Stmt::Store {
                    table,
                    key: named,
                    value: value.buffer,
                    stored: None,
                }],
            },
            Stmt::ForEach { table, key: key.buffer, value: value.buffer, body: vec![emit] },
        ]
    });
    let mut evaluator = Evaluator::new(&plan);
    let seen = [1, 2, 3, 1].map(|key| hit(&mut evaluator, key));
    assert_eq!(seen, [vec![101], vec![101, 102], vec![101, 102], vec![102]]);
}
