// The tab's state: its files, each with its pages, fields and conversation, and how it is kept across reloads.

import { report } from "./dom.js";
import { forget, keep, recall } from "./vault.js";

const NOT_KEPT = "This browser has no more room, so a reload would lose some of the work. Download it first.";
const LEAVING_MS = 2000;

export const library = {
  items: [],
  selected: null,
  unattached: { turns: [] }, // This has the conversation while there is no file.
  removals: [], // Each is {items, position, turns}, which Undo brings back.
  exportsMargins: false, // Whether the Markdown keeps running headers and footers.
  schema: "", // This is the text of the JSON Schema in use.
};

/** Gives the small part of a new item, which goes to sessionStorage. */
function blankItem() {
  return {
    id: crypto.getRandomValues(new Uint32Array(2)).join("-"),
    name: "",
    state: "waiting", // The others are reading, extracting, read, stopped and failed.
    fault: "",
    remedy: "", // After a failure this may be password, server or none, which is for a file that is at fault.
    count: 0, // The number of pages is 0 until the server has said it.
    range: "", // These are the pages that the user has chosen, such as "1-3,7".
    chosen: 1, // Questions are about this page.
    numbers: [], // These pages are in the vault.
    turns: [],
  };
}

const SMALL_MEMBERS = Object.keys(blankItem());
const views = [];
let isRestored = false;
let isLeaving = false;

/** Gives what has the conversation that is shown. */
export const current = () => library.selected ?? library.unattached;

export function onChange(view) {
  views.push(view);
}

/** Saves the state, and has every view show it. */
export function changed() {
  save();
  for (const view of views) view();
}

function smallPart(item) {
  return Object.fromEntries(SMALL_MEMBERS.map((name) => [name, item[name]]));
}

function save() {
  if (isLeaving || !isRestored) return;
  const kept = {
    ...library,
    items: library.items.map(smallPart),
    selected: library.selected?.id,
    removals: library.removals.map((removal) => ({ ...removal, items: removal.items.map(smallPart) })),
  };
  try {
    sessionStorage.setItem("library", JSON.stringify(kept));
  } catch {
    report(new Error(NOT_KEPT));
  }
}

// Leaving breaks the open requests, which must not be saved as their failure.
addEventListener("beforeunload", () => {
  save();
  isLeaving = true;
  setTimeout(() => (isLeaving = false), LEAVING_MS);
});

/** Puts a large part of an item into the vault: its file, its fields, or a page by its number. */
async function keepPart(item, part, value) {
  if (item.isDeleted) return;
  await keep(`${item.id}/${part}`, value).catch(() => report(new Error(NOT_KEPT)));
}

/** Adds a file, given as a data: URL. With a `fault` instead, it adds only the name. */
export async function addItem(name, { file = null, isPicture = false, fault = "" }) {
  const item = { ...blankItem(), name, fault, file, isPicture, pages: new Map(), fields: {} };
  if (fault) item.state = "failed";
  const earlierTurns = library.unattached.turns;
  if (!library.items.length && earlierTurns.every((turn) => turn.state !== "running")) {
    item.turns = earlierTurns.splice(0); // They stay on screen, as turns without an image.
  }
  await keepPart(item, "file", { file, isPicture });
  library.items.push(item);
  return item;
}

export async function putPage(item, page) {
  item.pages.set(page.page, page);
  item.numbers = [...item.pages.keys()];
  await keepPart(item, page.page, page);
}

/** Keeps the fields for each schema and choice of pages, so that going back to one costs nothing. */
export async function putFields(item, key, fields) {
  item.fields[key] = fields;
  await keepPart(item, "fields", item.fields);
}

/** Takes neighbouring items off the list, in a way that can be undone. So are the `turns` without a file. */
export function removeItems(items, turns = []) {
  const position = Math.max(library.items.indexOf(items[0]), 0);
  library.items = library.items.filter((item) => !items.includes(item));
  library.removals.push({ items, position, turns });
  library.selected = library.items[position] ?? library.items.at(-1) ?? null;
}

export function undoRemoval() {
  const { items, position, turns } = library.removals.pop();
  library.items.splice(position, 0, ...items);
  library.unattached.turns.unshift(...turns);
  library.selected = items[0] ?? library.selected;
}

export function deleteRemoved() {
  for (const item of library.removals.flatMap((removal) => removal.items)) {
    item.isDeleted = true;
    for (const part of ["file", "fields", ...item.numbers]) forget(`${item.id}/${part}`);
  }
  library.removals = [];
}

async function restoredItem(small) {
  const recallPart = (part) => recall(`${small.id}/${part}`);
  const item = { ...blankItem(), ...small, ...(await recallPart("file")) };
  item.fields = (await recallPart("fields")) ?? {};
  const pages = await Promise.all(item.numbers.map(recallPart));
  item.pages = new Map(pages.filter((page) => page?.saved).map((page) => [page.page, page]));
  if (item.state === "reading" || item.state === "extracting") item.state = "waiting";
  if (!item.file && item.state !== "failed") {
    item.state = "failed";
    item.fault = "The browser could not keep the file. Add it again.";
  }
  markUnfinished(item.turns);
  return item;
}

function markUnfinished(turns) {
  for (const turn of turns.filter((one) => one.state === "running")) {
    turn.state = "broken";
    turn.notes = ["Not finished: the page was reloaded."];
  }
}

export async function restore() {
  const kept = JSON.parse(sessionStorage.getItem("library"));
  if (kept) {
    kept.items = await Promise.all(kept.items.map(restoredItem));
    for (const removal of kept.removals ?? [])
      removal.items = await Promise.all(removal.items.map(restoredItem));
    kept.selected = kept.items.find((item) => item.id === kept.selected) ?? null;
    markUnfinished(kept.unattached.turns);
    Object.assign(library, kept);
  }
  isRestored = true;
}
