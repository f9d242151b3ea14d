// The tab's files, each with its pages and its conversation, and how they are kept across reloads.
//
// An item is {id, name, state, fault, count, numbers, turns, chosen}, which is small and goes to sessionStorage, and
// {file, isPicture, pages, markdown}, which go to the vault. The states are waiting, reading, read, stopped
// and failed. `unattached` has the conversation while there is no file.

import { report } from "./dom.js";
import { forget, keep, recall } from "./vault.js";

const NOT_KEPT = new Error("This browser has no more room, so a reload would lose some of the work. Download it first.");

export const library = { items: [], selected: null, unattached: { turns: [] }, restored: false };

export const current = () => library.selected ?? library.unattached;

// Leaving breaks the open requests, which must not count as their failure.
let leaving = false;
addEventListener("beforeunload", () => {
  save();
  leaving = true;
  setTimeout(() => (leaving = false), 2000);
});

export function save() {
  if (leaving || !library.restored) return;
  const small = ({ id, name, state, fault, count, numbers, turns, chosen }) => ({ id, name, state, fault, count, numbers, turns, chosen });
  const kept = { items: library.items.map(small), selected: library.selected?.id, unattached: library.unattached };
  try {
    sessionStorage.setItem("library", JSON.stringify(kept));
  } catch {
    report(NOT_KEPT);
  }
}

function keepPart(item, part, value) {
  if (library.items.includes(item)) return keep(`${item.id}/${part}`, value).catch(() => report(NOT_KEPT));
}

export async function add(name, file, isPicture) {
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  const item = { id, name, state: "waiting", fault: "", count: 0, numbers: [], turns: [], file, isPicture, pages: new Map() };
  if (!library.items.length && library.unattached.turns.every((turn) => turn.state !== "running")) {
    item.turns = library.unattached.turns.splice(0); // the conversation goes on with the first file
  }
  library.items.push(item);
  await keepPart(item, "file", { file, isPicture });
  return item;
}

export async function addPage(item, page) {
  await keepPart(item, page.page, page);
  item.pages.set(page.page, page);
  item.numbers = [...item.pages.keys()];
  save();
}

export async function setMarkdown(item, markdown) {
  item.markdown = markdown;
  await keepPart(item, "markdown", markdown);
}

export function remove(item) {
  library.items = library.items.filter((other) => other !== item);
  for (const part of ["file", "markdown", ...item.numbers]) forget(`${item.id}/${part}`).catch(() => {});
}

export async function restore() {
  const kept = JSON.parse(sessionStorage.getItem("library"));
  library.restored = !kept;
  if (!kept) return;
  for (const item of kept.items) {
    Object.assign(item, await recall(`${item.id}/file`), { markdown: await recall(`${item.id}/markdown`) });
    const pages = await Promise.all(item.numbers.map((number) => recall(`${item.id}/${number}`)));
    item.pages = new Map(pages.filter(Boolean).map((page) => [page.page, page]));
    if (item.state === "reading") item.state = "waiting";
    if (!item.file) Object.assign(item, { state: "failed", fault: "The file could not be kept. Add it again." });
  }
  for (const turn of [kept.unattached, ...kept.items].flatMap((item) => item.turns)) {
    if (turn.state === "running") Object.assign(turn, { state: "broken", notes: ["Not finished: the page was reloaded."] });
  }
  Object.assign(library, kept, { restored: true, selected: kept.items.find((item) => item.id === kept.selected) ?? null });
}
