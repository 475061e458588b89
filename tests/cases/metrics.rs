//! `--listen`: what a scrape shows, and what clients can't do to a trace.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use probe_tests::prometheus::{Prometheus, http, metrics_address};
use probe_tests::*;

use crate::programs::ORDERS;

/// A text that tries to end its label and its line, and to add a series of its own.
const HOSTILE: &str = r#""a\"} 1\nforged{b=\"\\\x1b""#;

struct Page(String);

impl Page {
    #[track_caller]
    fn of(address: &str) -> Self {
        let (status, text) = http(address, "GET /metrics").unwrap();
        assert_eq!(status, 200, "{text}");
        Self(text)
    }

    #[track_caller]
    fn has(&self, lines: &[&str]) {
        for line in lines {
            assert!(self.0.lines().any(|own| own == *line), "no `{line}` in\n{}", self.0);
        }
    }

    /// The values of the series that start with this text.
    fn values(&self, start: &str) -> Vec<f64> {
        let lines = self.0.lines().filter(|line| line.starts_with(start));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
    }

    fn total(&self, start: &str) -> f64 {
        self.values(start).iter().sum()
    }

    #[track_caller]
    fn passes_promtool(&self, t: &Test) {
        std::fs::write(t.file("page"), &self.0).unwrap();
        t.run("sh -c 'promtool check metrics < page'");
    }
}

/// Runs `block` with the server's address and a way to place so many orders, then presses Ctrl-C.
/// `ORDERS` in the arguments stands for the program.
fn serving(t: &Test, arguments: &str, block: impl FnOnce(&str, &dyn Fn(u32))) -> Trace {
    let orders = t.copy(&ORDERS, "orders");
    let run = t.bprobe(&format!("{} --listen 0", arguments.replace("ORDERS", "./orders")));
    run.on_test_backend().trace_attached(|bprobe| {
        block(&metrics_address(bprobe), &|count| drop(t.run(&format!("{orders} -n {count}"))));
        bprobe.signal(Signal::INT);
    })
}

case!(a_scrape_shows_all_hits_so_far, USER_AND_GUEST);
fn a_scrape_shows_all_hits_so_far(t: &Test) {
    let arguments = "attach -x ORDERS place_order --count --hist quantity --by order->item";
    let trace = serving(t, arguments, |address, place| {
        place(7);
        Page::of(address).has(&[
            r#"bprobe_hits_total{item="bolt"} 3"#,
            r#"bprobe_quantity_bucket{item="bolt",le="7"} 0"#,
            r#"bprobe_quantity_bucket{item="bolt",le="63"} 2"#,
            r#"bprobe_quantity_bucket{item="bolt",le="+Inf"} 3"#,
            r#"bprobe_quantity_sum{item="bolt"} 120"#,
            "bprobe_trace_hits_total 7",
        ]);
        place(1);
        Page::of(address).has(&[r#"bprobe_quantity_count{item="bolt"} 4"#]);
    });
    assert_eq!(trace.counts(), json!([[["bolt"], 4], [["nut"], 2], [["washer"], 2]]));
    assert_eq!(buckets(trace.rows("hist")[0]), json!([[8, 15, 2], [32, 63, 1], [64, 127, 1]]));
}

case!(intervals_reset_no_metric, USER);
fn intervals_reset_no_metric(t: &Test) {
    // With DWARF's stacks, the rows are kept in user space.
    for key in ["--by order->item", "--stack --unwind dwarf"] {
        let arguments = format!("attach -x ORDERS place_order --sum quantity {key} -i 1ms");
        serving(t, &arguments, |address, place| {
            for round in 1..=10 {
                place(100);
                let page = Page::of(address);
                let totals =
                    ["count", "sum"].map(|it| page.total(&format!("bprobe_quantity_{it}")));
                assert_eq!(totals, [100, 50_500].map(|each| f64::from(each * round)), "{}", page.0);
            }
        });
    }
}

case!(a_script_takes_nothing_back, USER.with(&[Feature::Prometheus]));
fn a_script_takes_nothing_back(t: &Test) {
    let script = "uprobe:ORDERS:place_order {
        @cleared[arg1 % 20] = count(); @zeroed = sum(arg1); @deleted[1] = hist(arg1); @most = max(arg1);
        @last = arg1; @stacks[ustack] = count(); @name = comm;
        clear(@cleared); zero(@zeroed); delete(@deleted, 1); clear(@stacks);
    }";
    serving(t, &format!("run -e '{script}' --metric shop"), |address, place| {
        place(4);
        Page::of(address).has(&[r#"shop_cleared_total{key0="0"} 2"#, "shop_last 40"]);
        place(2);
        let page = Page::of(address);
        page.has(&[
            r#"shop_cleared_total{key0="0"} 3"#,
            "shop_zeroed_sum 130",
            r#"shop_deleted_sum{key0="1"} 130"#,
            r#"shop_deleted_count{key0="1"} 6"#,
            "# TYPE shop_most gauge",
            "shop_most 40",
            "# TYPE shop_last gauge",
            "shop_last 20",
            r#"shop_name{value="orders"} 1"#,
        ]);
        assert_eq!(page.total(r#"shop_stacks_total{ustack="place_order;"#), 6.0, "{}", page.0);
        page.passes_promtool(t);
    });
}

case!(series_are_bounded_and_the_rest_counted, USER);
fn series_are_bounded_and_the_rest_counted(t: &Test) {
    let arguments = "attach -x ORDERS place_order --by '$pid' --max-keys 3 -i 1ms";
    serving(t, arguments, |address, place| {
        for _ in 0..5 {
            place(2);
            Page::of(address);
        }
        let page = Page::of(address);
        assert_eq!(page.values("bprobe_hits_total"), [2.0; 3]);
        page.has(&[
            r#"bprobe_trace_table_losses_total{metric="bprobe_hits_total",reason="dropped"} 4"#,
        ]);
    });
}

case!(prometheus_scrapes_and_answers, USER.with(&[Feature::Prometheus]));
fn prometheus_scrapes_and_answers(t: &Test) {
    let arguments = format!(
        "attach -x ORDERS place_order%return --latency --stats quantity --quantiles quantity \
         --lhist quantity,0,100,25 --by 'order->item,le={HOSTILE}'"
    );
    serving(t, &arguments, |address, place| {
        let prometheus = Prometheus::start(t, address);
        place(9);
        Page::of(address).passes_promtool(t);
        let found = prometheus.query(r#"bprobe_quantity_sum{item="nut"} == 150"#);
        assert_eq!(found[0].0["le_2"], "a\"} 1\nforged{b=\"\\\\u{1b}");
        let median = "histogram_quantile(0.5, sum by (le) (bprobe_latency_seconds_bucket))";
        let mean = "sum(bprobe_latency_seconds_sum) / sum(bprobe_latency_seconds_count)";
        for seconds in [median, mean].map(|query| prometheus.query(query)[0].1) {
            assert!(0.0 < seconds && seconds < 10.0, "{seconds}");
        }
    });
}

case!(idle_and_wrong_clients_keep_nobody_out, USER);
fn idle_and_wrong_clients_keep_nobody_out(t: &Test) {
    serving(t, "attach -x ORDERS place_order --count", |address, place| {
        let mut idle = Vec::from_iter((0..100).map(|_| TcpStream::connect(address).unwrap()));
        idle[99].write_all(b"GET /metrics HTTP/1.1\r\nHo").unwrap();
        let status = |request| http(address, request).unwrap().0;
        let requests = ["GET /healthz", "GET /", "GET /../metrics", "POST /metrics", "? ? ?"];
        assert_eq!(requests.map(status), [200, 404, 404, 405, 400]);
        Page::of(address).has(&["bprobe_hits_total 0"]);
        place(3);
        Page::of(address).has(&["bprobe_hits_total 3"]);
        assert_eq!(idle[0].read(&mut [0]).unwrap(), 0, "the oldest is closed");
    });
}

case!(a_blocked_output_stalls_no_scrape, USER);
fn a_blocked_output_stalls_no_scrape(t: &Test) {
    let orders = t.copy(&ORDERS, "orders");
    t.run("mkfifo unread");
    let _reader = std::fs::File::options().read(true).write(true).open(t.file("unread")).unwrap();
    let script = r#"uprobe:./orders:place_order { @calls = count(); printf("%999d\n", arg1); }"#;
    let mut bprobe =
        t.bprobe(&format!("run -e '{script}' -o unread --buffer-size 64K --listen 0")).spawn();
    bprobe.wait_for("attached");
    let (address, mut placed) = (metrics_address(&mut bprobe), 0.0);
    // Once the output is blocked, the buffer fills up and loses records.
    wait_until(|| {
        t.run(&format!("{orders} -n 1000"));
        placed += 1000.0;
        let page = Page::of(&address);
        assert_eq!(page.total("bprobe_calls_total"), placed);
        let lost = page.total(r#"bprobe_trace_losses_total{reason="lost"}"#);
        if lost > 0.0 { Ok(()) } else { Err(page.0) }
    });
}

case!(what_cannot_be_served_is_refused, USER);
fn what_cannot_be_served_is_refused(t: &Test) {
    let attach = |options: &str| t.attach_to(&ORDERS, "", &format!("place_order {options}"));
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let output = attach(&format!("--count --listen {address}")).status(1).output();
    output.says(&[&address, "in use"]);
    assert!(!output.stderr.contains("attached") && output.stdout.is_empty(), "{output}");
    attach("--listen 0").refused(&["has none", "--count"]);
    attach("--count --outstanding --listen 0").refused(&["--outstanding"]);
    attach("--count --listen 0 --metric a-b").refused(&["letters"]);
    attach("--count --metric shop").refused(&["--listen"]);
    t.bprobe("run -e 'begin { print(1); }' --listen 0").refused(&["has none"]);
}
