//! The flame graph: an SVG that can be read without its script, and fills the width of its window.

use super::{Layer, Origin, Picture, inert};

const SCRIPT: &str = include_str!("flame.js");
const STYLE: &str = include_str!("flame.css");

const ROW_HEIGHT: usize = 17;
const HEADER_HEIGHT: usize = 84;
const FOOTER_HEIGHT: usize = 32;
/// In percent of the whole. Narrower frames would only make the file large and the browser slow.
const NARROWEST_FRAME: f64 = 0.005;
const NARROWEST_LABEL: f64 = 1.5;

const LEGEND: [(Origin, &str); 4] = [
    (Origin::User, "user"),
    (Origin::UserInlined, "user, inlined"),
    (Origin::Kernel, "kernel"),
    (Origin::KernelInlined, "kernel, inlined"),
];

/// A layer that neighbouring paths share, between two running totals of the weights.
struct Block<'a> {
    layer: &'a Layer,
    depth: usize,
    start: i128,
    end: i128,
}

pub(super) fn draw(picture: &Picture) -> String {
    let root = Layer { name: "all".to_owned(), origin: Origin::Label };
    let mut blocks = blocks(picture, &root);
    let total = blocks.first().map_or(0, |root| root.end);
    let percent = |weight: i128| weight as f64 * 100.0 / total as f64;
    let count = blocks.len();
    blocks.retain(|block| total > 0 && percent(block.end - block.start) >= NARROWEST_FRAME);
    let mut subtitle = picture.subtitle();
    if total > 0 && blocks.len() < count {
        subtitle += &format!(". Frames too narrow to draw: {}", count - blocks.len());
    }
    let rows = blocks.iter().map(|block| block.depth + 1).max().unwrap_or(2);
    let floor = HEADER_HEIGHT + rows * ROW_HEIGHT;

    let mut svg = format!(
        r#"<?xml version="1.0" encoding="UTF-8"?>
<svg xmlns="http://www.w3.org/2000/svg" width="100%" height="{height}">
<title>{title}</title>
<style>{STYLE}</style>
<rect id="paper" width="100%" height="100%"/>
<text id="title" x="1%" y="24">{title}</text>
<text x="1%" y="44">{subtitle}</text>
"#,
        height = floor + FOOTER_HEIGHT,
        title = escaped(&inert(&picture.title())),
        subtitle = escaped(&inert(&subtitle)),
    );
    if blocks.is_empty() {
        let why = if picture.hits == 0 { "no probe was hit" } else { "no sum is above zero" };
        return svg
            + &format!("<text x=\"1%\" y=\"{floor}\">Nothing to draw: {why}.</text>\n</svg>\n");
    }
    svg += &controls(floor);
    svg += "<svg x=\"1%\" width=\"98%\">\n";
    for Block { layer, depth, start, end } in blocks {
        let (left, width) = (percent(start), percent(end - start));
        svg += &format!(
            "<svg class=\"frame{narrow}\" x=\"{left:.6}%\" y=\"{top}\" width=\"{width:.6}%\" \
             height=\"16\" data-start=\"{start}\" data-end=\"{end}\" data-depth=\"{depth}\">\
             <title>{name} ({amount}, {width:.2}%{remark})</title>\
             <rect width=\"100%\" height=\"16\" fill=\"{fill}\"/>\
             <text x=\"3\" y=\"12\">{name}</text></svg>\n",
            narrow = if width < NARROWEST_LABEL { " narrow" } else { "" },
            top = floor - (depth + 1) * ROW_HEIGHT,
            name = escaped(&layer.name),
            amount = picture.amount(end - start),
            remark = remark(layer.origin),
            fill = color(layer.origin, &layer.name),
        );
    }
    svg + &format!("</svg>\n<script><![CDATA[\n{SCRIPT}]]></script>\n</svg>\n")
}

/// The root comes first. The paths are sorted, so those that share a start are neighbours.
fn blocks<'a>(picture: &'a Picture, root: &'a Layer) -> Vec<Block<'a>> {
    let mut blocks: Vec<Block<'a>> = Vec::new();
    // The blocks of the path before, by depth.
    let mut open: Vec<usize> = Vec::new();
    let mut start = 0i128;
    for (path, weight) in &picture.weights {
        let end = start.saturating_add(*weight);
        for (depth, layer) in [root].into_iter().chain(path).enumerate() {
            match open.get(depth).and_then(|index| blocks.get_mut(*index)) {
                Some(block) if block.layer == layer => block.end = end,
                _ => {
                    open.truncate(depth);
                    open.push(blocks.len());
                    blocks.push(Block { layer, depth, start, end });
                }
            }
        }
        start = end;
    }
    blocks
}

/// The legend, the search box, and the lines that the script writes in.
fn controls(floor: usize) -> String {
    let mut svg = "<svg x=\"1%\" y=\"56\">".to_owned();
    let mut left = 0;
    for (origin, name) in LEGEND {
        svg += &format!(
            r#"<rect x="{left}" width="12" height="12" fill="{}"/><text x="{}" y="11">{name}</text>"#,
            color(origin, ""),
            left + 16
        );
        left += 32 + 7 * name.len();
    }
    svg + &format!(
        r#"</svg>
<foreignObject x="74%" y="50" width="25%" height="26"><input xmlns="http://www.w3.org/1999/xhtml" id="search" type="search" placeholder="Search (/)" aria-label="Search"/></foreignObject>
<text id="matched" x="99%" y="44"/>
<text id="details" x="1%" y="{}">Click a frame to zoom in; Esc goes back.</text>
"#,
        floor + 20
    )
}

fn remark(origin: Origin) -> &'static str {
    match origin {
        Origin::Label | Origin::User => "",
        Origin::UserInlined => ", inlined",
        Origin::Kernel => ", kernel",
        Origin::KernelInlined => ", kernel, inlined",
    }
}

/// The origin sets the colour and the name its shade, so a function looks alike in every graph.
fn color(origin: Origin, name: &str) -> String {
    let (hue, saturation, lightness) = match origin {
        Origin::Label => (0, 0, 82),
        Origin::User => (14, 90, 64),
        Origin::UserInlined => (34, 95, 84),
        Origin::Kernel => (200, 75, 64),
        Origin::KernelInlined => (180, 65, 85),
    };
    format!("hsl({},{saturation}%,{lightness}%)", hue + crc32fast::hash(name.as_bytes()) % 22)
}

/// For text between tags; traced text never stands in an attribute.
fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
