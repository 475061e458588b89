// Makes a flame graph interactive: details on hover, zoom on click, and search.

/**
 * @typedef {object} Frame
 * @property {Element} element
 * @property {string} name
 * @property {number} depth 0 is the root.
 * @property {number} start The weight of all that lies to its left.
 * @property {number} end
 */

/** In percent of the graph's width. */
const NARROWEST_LABEL = 1.5;

/**
 * Callers come before what they call, and the left before the right.
 * @type {Frame[]}
 */
const allFrames = Array.from(document.querySelectorAll(".frame"), (element) => ({
  element,
  name: element.querySelector("text")?.textContent ?? "",
  depth: Number(element.getAttribute("data-depth")),
  start: Number(element.getAttribute("data-start")),
  end: Number(element.getAttribute("data-end")),
}));
const root = allFrames[0];
const searchBox = /** @type {HTMLInputElement} */ (document.querySelector("#search"));
const details = /** @type {Element} */ (document.querySelector("#details"));
const matched = /** @type {Element} */ (document.querySelector("#matched"));
const usage = details.textContent;

/**
 * Gives one frame the whole width.
 * @param {Frame} target
 */
function zoom(target) {
  const scale = 100 / (target.end - target.start);
  for (const { element, depth, start, end } of allFrames) {
    const left = Math.max(start, target.start);
    const width = Math.max(Math.min(end, target.end) - left, 0) * scale;
    element.classList.toggle("outside", width === 0);
    element.classList.toggle("caller", depth < target.depth);
    element.classList.toggle("narrow", width < NARROWEST_LABEL);
    element.setAttribute("x", `${(left - target.start) * scale}%`);
    element.setAttribute("width", `${width}%`);
  }
}

/**
 * Names are full of brackets and stars, so the text counts both as it is and as a pattern.
 * @param {string} text
 * @returns {(name: string) => boolean}
 */
function matcher(text) {
  try {
    const pattern = new RegExp(text, "i");
    return (name) => name.includes(text) || pattern.test(name);
  } catch {
    return (name) => name.includes(text);
  }
}

/** Marks the frames that match, and shows the share of the stacks that hold one. */
function search() {
  const text = searchBox.value;
  const matches = matcher(text);
  let weight = 0;
  let countedUpTo = 0;
  for (const frame of allFrames) {
    const isMatch = text !== "" && frame !== root && matches(frame.name);
    frame.element.classList.toggle("match", isMatch);
    if (isMatch && frame.start >= countedUpTo) {
      weight += frame.end - frame.start;
      countedUpTo = frame.end;
    }
  }
  matched.textContent = text && `${((100 * weight) / root.end).toFixed(2)}% match`;
}

for (const frame of allFrames) {
  frame.element.addEventListener("click", () => zoom(frame));
  frame.element.addEventListener("mouseenter", () => {
    details.textContent = frame.element.querySelector("title")?.textContent ?? "";
  });
  frame.element.addEventListener("mouseleave", () => {
    details.textContent = usage;
  });
}
searchBox.addEventListener("input", search);
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    zoom(root);
  } else if (event.key === "/" && event.target !== searchBox) {
    event.preventDefault();
    searchBox.focus();
  }
});
