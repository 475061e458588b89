//! Expressions on the values of one event.

use super::*;

fn field(name: &str) -> Option<Value<'static>> {
    let text = |text: &'static str| Value::Text(text.into());
    Some(match name {
        "n" => integer(-7),
        "big" => integer(u64::MAX.into()),
        "ratio" => Value::Double(0.5f64.to_bits()),
        "name" => text("eth0"),
        "cut" => Value::Truncated(Box::new(text("/var/l"))),
        "state" => Value::Word("OPEN".into()),
        "p" => Value::Hex(0),
        "p->size" => Value::Absent(Status::Null),
        "box" => Value::Struct(vec![("sides".into(), Value::List(vec![integer(3), integer(4)]))]),
        _ => return None,
    })
}

fn verdict(text: &str) -> Value<'static> {
    RecordedExpr::condition(text).unwrap().value(&field)
}

#[test]
fn conditions_hold() {
    for text in [
        "n / 2 == -3 && n % 2 == -1 && n >> 1 == -4 && (n & 0xff) == 249 && ~n == 6",
        "(unsigned char)n == 249 && (long)big == -1 && big > 0 && (int)(ratio * 5) == 2",
        "ratio < 1 && -ratio == -0.5 && 1ms == 1000000 && -EINVAL == -22",
        r#"name == "eth0" && name != "eth" && startswith(name, "et") && contains(name, "h0")"#,
        r#"strlen(name) == 4 && strncmp(name, "eth1", 3) == 0 && name[0] == 'e'"#,
        r#"cut != "/usr/lib" && cut != "/var" && startswith(cut, "/var") && contains(cut, "ar")"#,
        r#"state == OPEN && CLOSED != state && state == "OPEN""#,
        "box.sides[1] == 4 && len(box->sides) == 2",
        "!(p && p->size) && (n < 0 || other) && (p ? other : 1)",
    ] {
        assert_eq!(verdict(text), Value::Bool(true), "{text}");
        assert_eq!(verdict(&format!("!({text})")), Value::Bool(false), "{text}");
    }
}

#[test]
fn what_can_not_be_known_is_absent() {
    for (text, status) in [
        ("p->size > 1", Status::Null),
        (r#"cut == "/var/log""#, Status::Truncated),
        (r#"contains(cut, "log")"#, Status::Truncated),
        ("strlen(cut)", Status::Truncated),
        ("1 / (n + 7)", Status::Undefined),
        ("big * big * big", Status::Undefined),
        ("name + 1", Status::Undefined),
        ("state == 1", Status::Undefined),
        ("box.sides[2]", Status::Undefined),
    ] {
        assert_eq!(verdict(text), Value::Absent(status), "{text}");
    }
    assert_eq!(verdict("other > 1"), Value::Unknown);
}
