//! The results, as the rows of a Markdown table.

/// How a figure is spelled.
#[derive(Clone, Copy)]
pub enum Unit {
    Seconds,
    Bytes,
    Events,
}

pub fn heading(first: &str, second: &str) {
    println!("\n| work | {first} | {second} | ratio | goal |\n|---|---|---|---|---|");
}

/// The goal is for `figure` to be at most so many times `base`.
pub fn row(work: &str, unit: Unit, base: f64, figure: f64, goal: Option<f64>) {
    let ratio = if base > 0.0 { format!("{:.3}", figure / base) } else { String::new() };
    let verdict = |goal| if figure <= goal * base { "met" } else { "**missed**" };
    let goal = goal.map_or(String::new(), |goal| format!("{goal:.2}, {}", verdict(goal)));
    println!("| {work} | {} | {} | {ratio} | {goal} |", spell(base, unit), spell(figure, unit));
}

pub fn skipped(work: &str, why: &str) {
    println!("| {work} | | | | skipped: {why} |");
}

fn spell(figure: f64, unit: Unit) -> String {
    match unit {
        Unit::Seconds if figure >= 1.0 => format!("{figure:.2} s"),
        Unit::Seconds if figure >= 1e-3 => format!("{:.0} ms", figure * 1e3),
        Unit::Seconds => format!("{:.0} ns", figure * 1e9),
        Unit::Bytes => format!("{:.0} MB", figure / 1e6),
        Unit::Events => format!("{figure:.0}"),
    }
}
