//! The fixtures whose places and values are known beforehand, in the builds that matter.

use probe_tests::*;

fixture!(
    DEPOT,
    "depot",
    r#"gcc -O2 -g -ffunction-sections -Wl,--gc-sections depot.c annex.c -o "$OUT""#
);
fixture!(DEPOT_O0, "depot", r#"gcc -O0 -g -static depot.c annex.c -o "$OUT""#);
fixture!(
    DEPOT_CLANG,
    "depot",
    r#"clang -O2 -g -ffunction-sections -fuse-ld=lld -Wl,--gc-sections depot.c annex.c -o "$OUT""#
);
fixture!(DEPOT_CLANG_O0, "depot", r#"clang -O0 -gdwarf-4 -no-pie depot.c annex.c -o "$OUT""#);
pub const DEPOTS: [&Fixture; 4] = [&DEPOT, &DEPOT_O0, &DEPOT_CLANG, &DEPOT_CLANG_O0];

fixture!(PARCEL, "parcel", r#"gcc -O2 -g3 parcel.c -o "$OUT""#);
fixture!(PARCEL_O0, "parcel", r#"gcc -O0 -gdwarf-4 parcel.c -o "$OUT""#);
fixture!(PARCEL_CLANG, "parcel", r#"clang -O2 -gdwarf-4 parcel.c -o "$OUT""#);
fixture!(PARCEL_CLANG_O0, "parcel", r#"clang -O0 -g parcel.c -o "$OUT""#);
pub const PARCELS: [&Fixture; 4] = [&PARCEL, &PARCEL_O0, &PARCEL_CLANG, &PARCEL_CLANG_O0];

fixture!(
    METERED,
    "metered",
    r#"gcc -O2 -g -shared -fPIC meter.c -Wl,--version-script=meter.map -o "${OUT%/*}/libmeter.so"
       gcc -O2 -g -pthread metered.c -L"${OUT%/*}" -lmeter -Wl,-rpath,'$ORIGIN' -o "$OUT""#
);

/// The number of the line of `depot.c` that has this comment.
pub fn depot_line(comment: &str) -> usize {
    let comment = format!("/* {comment} */");
    let index =
        include_str!("../fixtures/depot.c").lines().position(|line| line.contains(&comment));
    index.expect("a line with the comment") + 1
}

/// One field of each record.
pub fn each(records: &[Value], field: &str) -> Value {
    records.iter().map(|record| record[field].clone()).collect()
}
