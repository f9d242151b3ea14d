// The selected file's pages, each beside its text.

import { element, placed, ui } from "./dom.js";
import { current, save } from "./library.js";

const ASIDES = ["Page-header", "Page-footer", "Picture"];
// The server has sanitized it. The page's policy lets no other string become markup.
const serverHtml = globalThis.trustedTypes?.createPolicy("server", { createHTML: (html) => html }) ?? { createHTML: (html) => html };

/** The page that a question is about. */
export const chosenPage = () => current().chosen ?? 1;

const pageNode = (number) => ui.pages.querySelector(`[data-page="${number}"]`);

/** The layer over a page's picture that takes an answer's boxes. */
export const foundLayer = (number) => pageNode(number)?.querySelector(".found");

export function showPages(item) {
  ui.pages.replaceChildren();
  if (item?.isPicture && !item.pages.has(1)) showPage({ page: 1, image: item.file });
  for (const page of item?.pages.values() ?? []) showPage(item.isPicture ? { image: item.file, ...page } : page);
}

export function showPage(page) {
  const node = element("article", "page");
  const frame = element("div", "frame");
  const text = element("div", "page-text");
  node.dataset.page = page.page;
  node.append(element("h2", "", `Page ${page.page}`), frame, text);
  if (page.image) {
    const size = page.width ? { width: page.width, height: page.height } : {};
    frame.append(Object.assign(new Image(), { src: page.image, alt: `Page ${page.page}`, loading: "lazy", ...size }));
  }
  if (page.error) text.append(element("p", "failed", `This page could not be read: ${page.error}`));
  for (const problem of page.problems ?? []) text.append(element("p", "problem", `Check this page: ${problem}`));
  if (page.elements?.length === 0) text.append(element("p", "note", "This page has no text."));
  const pairs = (page.elements ?? []).map((one) => linked(one, page));
  text.append(...pairs.map(([block]) => block));
  // Small boxes last, so that they can be pointed at within large ones.
  frame.append(...pairs.filter(([, region]) => region).sort((a, b) => b[2] - a[2]).map(([, region]) => region));
  frame.append(foundLayer(page.page) ?? element("div", "found"));
  (pairs[0]?.[0] ?? node).tabIndex = 0;
  node.addEventListener("click", () => choose(page.page));
  node.addEventListener("keydown", (event) => event.key === "Enter" && choose(page.page));
  pageNode(page.page)?.remove();
  ui.pages.insertBefore(node, [...ui.pages.children].find((other) => other.dataset.page > page.page) ?? null);
  showChoice(chosenPage());
}

function choose(number) {
  current().chosen = number;
  save();
  showChoice(number);
}

function showChoice(number) {
  for (const node of ui.pages.children) node.setAttribute("aria-current", node.dataset.page === `${number}`);
  ui.subject.textContent = ui.pages.children.length > 1 ? `About page ${number}; click another, or press Enter on it.` : "";
}

/** An element's text, its box and that box's area. Pointing at either marks both. */
function linked({ category, html, box, doubt }, { width, height }) {
  const block = element("div", "element", html ? "" : `[${category}]`);
  if (html) block.innerHTML = serverHtml.createHTML(html);
  if (doubt) block.append(element("p", "note", `Doubtful: ${doubt}.`));
  block.tabIndex = -1;
  block.classList.toggle("aside", ASIDES.includes(category));
  const region = box && element("div", "region", "", placed(box.map((edge, i) => edge / (i % 2 ? height : width))));
  const both = [block, region].filter(Boolean);
  const mark = (on) => () => both.forEach((node) => node.classList.toggle("pointed", on));
  for (const node of both) {
    node.classList.toggle("doubtful", Boolean(doubt));
    for (const type of ["mouseenter", "focus"]) node.addEventListener(type, mark(true));
    for (const type of ["mouseleave", "blur"]) node.addEventListener(type, mark(false));
  }
  region?.addEventListener("click", () => block.focus());
  return [block, region, box ? (box[2] - box[0]) * (box[3] - box[1]) : 0];
}

// Tab goes from page to page, and the arrows through a page's elements.
ui.pages.addEventListener("keydown", (event) => {
  const next = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[event.key];
  if (!next?.matches(".element")) return;
  event.preventDefault();
  next.focus();
});
