// Links a box on a page to its text. A click or the keyboard selects the two, and the mouse only hovers.
//
// The two marks are separate, because scrolling moves other boxes under a mouse that has not moved.

import { ui } from "./dom.js";

const pairs = new WeakMap(); // For a text or a box, this has {text, box}.

/** The box may be null. */
export function link(text, box) {
  const pair = { text, box };
  pairs.set(text, pair);
  if (box) pairs.set(box, pair);
}

function pairAt(target) {
  return pairs.get(target.closest(".element, .region"));
}

/** Gives the class to these nodes, and to no others. */
function markOnly(className, nodes) {
  for (const node of ui.work.querySelectorAll(`.${className}`)) node.classList.remove(className);
  for (const node of nodes) node?.classList.add(className);
}

export function select(...nodes) {
  markOnly("hovered", []);
  markOnly("selected", nodes);
}

/** Selects a page's text with its box. */
export function selectText(text) {
  select(text, pairs.get(text).box);
}

/** Scrolls no further than it must. A text that cannot fit is shown from its start. */
function reveal(text) {
  text.scrollIntoView({ block: "nearest" });
  const viewTop = Math.max(ui.pages.getBoundingClientRect().top, 0);
  if (text.getBoundingClientRect().top < viewTop) text.scrollIntoView({ block: "start" });
}

function focusText(text) {
  text.focus({ preventScroll: true });
  selectText(text);
  reveal(text);
}

function connectHovering() {
  let hovered;
  const hover = (pair) => {
    if (pair === hovered && pair?.text.matches(".hovered")) return;
    if (pair || hovered) markOnly("hovered", [pair?.text, pair?.box]);
    hovered = pair;
  };
  ui.pages.addEventListener("pointermove", (event) => {
    if (event.pointerType !== "touch") hover(pairAt(event.target));
  });
  ui.pages.addEventListener("pointerleave", () => hover(undefined));
  document.addEventListener("scroll", () => hover(undefined), { capture: true });
}

export function connectMarks() {
  connectHovering();
  ui.pages.addEventListener("focusin", (event) => {
    const pair = pairAt(event.target);
    if (pair) selectText(pair.text);
  });
  ui.pages.addEventListener("click", (event) => {
    if (event.target.matches(".region")) focusText(pairAt(event.target).text);
  });
  // Tab goes from page to page, and the arrows through a page's elements.
  ui.pages.addEventListener("keydown", (event) => {
    const { nextElementSibling, previousElementSibling } = event.target;
    const next = { ArrowDown: nextElementSibling, ArrowUp: previousElementSibling }[event.key];
    if (!next?.matches(".element")) return;
    event.preventDefault();
    focusText(next);
  });
}
