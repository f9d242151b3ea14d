// Shows the selected file's pages, each as a picture beside its text.
//
// An `item` is a file with its state, as library.js defines it. A `page` is the server's JSON for one page.
// Its `elements` are blocks such as paragraphs and tables, and each may have a box on the picture.

import { element, placedOnPage, ui } from "./dom.js";
import { changed, library, onChange } from "./library.js";
import { link, selectText } from "./marks.js";
import { chosenNumbers, shownPages } from "./ranges.js";
import { explainCause, READERS, sentence } from "./wording.js";

// These categories are running headers and footers. Each has the label that the user sees.
const MARGINS = { "Page-header": "Header", "Page-footer": "Footer" };

// The server has sanitized the elements' HTML. The page's policy lets no other string become markup.
const asMarkup = { createHTML: (html) => html };
const serverHtml = globalThis.trustedTypes?.createPolicy("server", asMarkup) ?? asMarkup;

const shown = new Map(); // This has {page, node} for each page on screen, by its number.
let shownItem = null;

/** Gives the number of the "chosen" page, which is the one that a question in the chat is about. */
export function chosenPage(item) {
  const numbers = chosenNumbers(item);
  return numbers.includes(item.chosen) ? item.chosen : (numbers[0] ?? 1);
}

export const pageNode = (number) => shown.get(number)?.node;

/** Gives a layer over a page's picture: `answer-boxes` or `field-boxes`. */
export const layerOf = (number, name) => pageNode(number)?.querySelector(`.${name}`);

function pagesOf(item) {
  if (!item) return [];
  if (!item.isPicture) return shownPages(item);
  // A picture is shown before it has been read, and also if that fails.
  return [{ page: 1, image: item.file, ...item.pages.get(1) }];
}

function showPages() {
  const item = library.selected;
  const isNewItem = item !== shownItem;
  if (isNewItem) {
    shownItem = item;
    shown.clear();
    ui.pages.replaceChildren();
  }
  const pages = pagesOf(item);
  const numbers = new Set(pages.map((page) => page.page));
  for (const [number, { node }] of shown) {
    if (numbers.has(number)) continue;
    node.remove();
    shown.delete(number);
  }

  const chosen = item && chosenPage(item);
  let previous = null;
  for (const page of pages) {
    const node = upToDateNode(page);
    if (!node.isConnected) ui.pages.insertBefore(node, previous ? previous.nextSibling : ui.pages.firstChild);
    node.setAttribute("aria-current", page.page === chosen);
    previous = node;
  }
  ui.pages.classList.toggle("exports-margins", library.exportsMargins);
  if (isNewItem && pageNode(chosen)) {
    ui.pages.scrollTop += pageNode(chosen).getBoundingClientRect().top - ui.pages.getBoundingClientRect().top;
  }
}

/** Makes a page's node anew only if it has changed, so that the user's selection and focus stay. */
function upToDateNode(page) {
  const old = shown.get(page.page);
  if (old && old.page.elements === page.elements && old.page.error === page.error) return old.node;
  const node = makePage(page);
  if (old) replacePage(old.node, node);
  shown.set(page.page, { page, node });
  return node;
}

/** Swaps a page's node, and carries over the focus, the selection and the layers of boxes. */
function replacePage(oldNode, node) {
  const oldTexts = [...oldNode.querySelectorAll(".element")];
  const texts = node.querySelectorAll(".element");
  const focused = texts[oldTexts.indexOf(document.activeElement)];
  const selected = texts[oldTexts.findIndex((text) => text.matches(".selected"))];
  for (const name of [".answer-boxes", ".field-boxes"])
    node.querySelector(name).replaceWith(oldNode.querySelector(name));
  oldNode.replaceWith(node);
  focused?.focus({ preventScroll: true });
  if (selected) selectText(selected);
}

function makePage(page) {
  const heading = element("h2", "", `Page ${page.page}`);
  if (page.read_by) heading.append(element("span", "read-by", ` · ${READERS[page.read_by]}`));
  const frame = makeFrame(page);
  const column = element("div", "page-text");
  column.append(...makeRemarks(page));

  const boxes = [];
  for (const one of page.elements ?? []) {
    const text = makeText(one);
    const box = one.box ? element("div", "region", "", placedOnPage(one.box, page)) : null;
    box?.classList.toggle("doubtful", Boolean(one.doubt));
    link(text, box);
    column.append(text);
    if (box) boxes.push({ box, area: (one.box[2] - one.box[0]) * (one.box[3] - one.box[1]) });
  }
  // Small boxes come last, so that they can be pointed at within large ones.
  boxes.sort((one, other) => other.area - one.area);
  frame.append(...boxes.map(({ box }) => box), element("div", "field-boxes"), element("div", "answer-boxes"));

  const node = element("article", "page");
  node.dataset.page = page.page;
  node.append(heading, frame, column);
  (column.querySelector(".element") ?? node).tabIndex = 0;
  return node;
}

function makeFrame(page) {
  const frame = element("div", "frame");
  if (!page.image) return frame;
  const image = new Image();
  image.loading = "lazy";
  image.alt = `Page ${page.page}`;
  image.src = page.image;
  if (page.width) {
    image.width = page.width;
    image.height = page.height;
    frame.style.setProperty("--aspect", page.width / page.height);
  }
  frame.append(image);
  return frame;
}

function makeRemarks(page) {
  if (page.error) return [element("p", "failed", `This page could not be read. ${sentence(page.error)}`)];
  const remarks = (page.problems ?? []).map((problem, index) => {
    const node = element("p", "problem");
    node.append(
      element("strong", "", `Check this page: ${problem}. `),
      explainCause(page.problem_causes[index]),
    );
    return node;
  });
  if (page.elements?.length === 0) remarks.push(element("p", "note", "This page has no text."));
  return remarks;
}

function makeText({ category, html, doubt }) {
  const node = element("div", "element", `[${category}]`);
  if (html) node.innerHTML = serverHtml.createHTML(html);
  node.tabIndex = -1;
  node.classList.toggle("aside", category === "Picture" || category in MARGINS);
  node.classList.toggle("doubtful", Boolean(doubt));
  if (category in MARGINS)
    node.append(element("p", "note left-out", `${MARGINS[category]}: left out of the Markdown`));
  if (doubt) node.append(element("p", "note", `Doubtful: ${doubt}. Compare it with the picture.`));
  return node;
}

function choosePageAt(target) {
  const node = target.closest(".page");
  if (!node) return;
  library.selected.chosen = Number(node.dataset.page);
  changed();
}

/** Gives how many pixels of a page's height are in view. */
function heightInView(node) {
  const view = ui.pages.getBoundingClientRect();
  const panel = ui.panel.getBoundingClientRect();
  const liesOverPages = panel.left < view.right;
  const viewBottom = Math.min(view.bottom, liesOverPages ? panel.top : innerHeight);
  const { top, bottom } = node.getBoundingClientRect();
  return Math.min(bottom, viewBottom) - Math.max(top, view.top, 0);
}

/** Once the chosen page is scrolled out of view, questions are about the one that is seen most. */
function followScrolling() {
  const chosen = library.selected && pageNode(chosenPage(library.selected));
  if (!chosen || heightInView(chosen) > 0) return;
  const seen = [...ui.pages.children].filter((node) => heightInView(node) > 0);
  seen.sort((one, other) => heightInView(other) - heightInView(one));
  if (seen.length) choosePageAt(seen[0]);
}

function connectScrolling() {
  // Tabbing to the chat's input scrolls through all later pages. That must not change the chosen page.
  let isTabbing = false;
  document.addEventListener("keydown", (event) => {
    if (event.key === "Tab") isTabbing = true;
    else if (ui.pages.contains(event.target)) isTabbing = false;
  });
  for (const type of ["wheel", "pointerdown"]) document.addEventListener(type, () => (isTabbing = false));
  for (const scroller of [ui.pages, document]) {
    scroller.addEventListener("scroll", () => {
      if (!isTabbing) followScrolling();
    });
  }
}

export function connectPages() {
  connectScrolling();
  onChange(showPages);
  ui.pages.addEventListener("click", (event) => choosePageAt(event.target));
  ui.pages.addEventListener("keydown", (event) => {
    if (event.key === "Enter") choosePageAt(event.target);
  });
}
