// The list of files, and the ways to add and remove them.

import { stopAnswer } from "./answers.js";
import { button, counted, onClick, setText, ui } from "./dom.js";
import {
  addItem,
  changed,
  deleteRemoved,
  library,
  onChange,
  removeItems,
  restore,
  undoRemoval,
} from "./library.js";
import { labelsFor } from "./names.js";
import { readFile } from "./picture.js";
import { readNext, suspendReading } from "./reading.js";
import { MAX_FILE_BYTES, TOO_LARGE } from "./wording.js";

let opening = restore(); // Files are opened in turn, after those that were kept.
let listed = []; // These items have buttons.
let scrolledTo = null;

/** Waits for all the files that have been handed over so far. */
export const filesOpened = () => opening;

function select(item) {
  library.selected = item;
  changed();
}

function showFiles() {
  const { items, selected } = library;
  const isSameList = items.length === listed.length && items.every((item, index) => item === listed[index]);
  if (!isSameList) listFiles();
  items.forEach((item, index) => {
    const node = ui.files.children[index];
    node.dataset.state = item.state;
    node.setAttribute("aria-current", item === selected);
  });

  const selectedNode = ui.files.children[items.indexOf(selected)];
  if (selectedNode && selectedNode !== scrolledTo && !ui.files.hidden) {
    // Only the list scrolls here. `scrollIntoView` would move the whole page on a phone.
    ui.files.scrollLeft = selectedNode.offsetLeft - (ui.files.clientWidth - selectedNode.offsetWidth) / 2;
    scrolledTo = selectedNode;
  }
}

function listFiles() {
  const focusedItem = listed[[...ui.files.children].indexOf(document.activeElement)];
  listed = [...library.items];
  const labels = labelsFor(listed.map((item) => item.name));
  const nodes = listed.map((item, index) => {
    const node = button(labels[index], () => select(item));
    node.title = item.name;
    return node;
  });
  ui.files.replaceChildren(...nodes);
  nodes[listed.indexOf(focusedItem)]?.focus();
}

async function contentOf(file) {
  if (file.size > MAX_FILE_BYTES) return { fault: TOO_LARGE };
  try {
    const content = await readFile(file);
    return file.size ? content : { fault: "The file is empty. Get a whole copy of it, and add that." };
  } catch {
    return { fault: "This cannot be opened. If it is a folder, drop the files that are in it." };
  }
}

/** Adds the files, and shows the first of them. */
function open(files) {
  ui.error.textContent = "";
  [...files].forEach((file, index) => {
    opening = opening.then(async () => {
      const item = await addItem(file.name, await contentOf(file));
      select(index === 0 ? item : (library.selected ?? item));
      readNext();
    });
  });
}

function showRemovals() {
  const removal = library.removals.at(-1);
  ui.removed.hidden = !removal || ui.work.hidden;
  if (!removal) return;
  const { items } = removal;
  let text = items.length === 1 ? `Removed ${items[0].name}.` : `Removed ${counted(items.length, "file")}.`;
  if (!items.length) text = "Removed the conversation.";
  const earlierCount = library.removals.slice(0, -1).flatMap((earlier) => earlier.items).length;
  if (earlierCount) text += ` Undo also brings back the ${counted(earlierCount, "file")} removed before.`;
  setText(ui.removedText, text);
}

/** The focus goes to Undo, so that pressing Enter again removes nothing more. */
function remove(items, turns) {
  for (const item of items) {
    suspendReading(item);
    stopAnswer(item);
  }
  removeItems(items, turns);
  ui.error.textContent = "";
  changed();
  ui.undo.focus();
}

function startOver() {
  if (!library.items.length && !library.unattached.turns.length) return;
  stopAnswer(library.unattached);
  remove(library.items, library.unattached.turns.splice(0));
}

function connectRemoving() {
  onClick(ui.remove, () => remove([library.selected]));
  onClick(ui.reset, startOver);
  onClick(ui.undo, () => {
    undoRemoval();
    changed();
    readNext();
    if (ui.removed.hidden) (ui.files.querySelector('[aria-current="true"]') ?? ui.choose).focus();
  });
  onClick(ui.delete, () => {
    deleteRemoved();
    changed();
    ui.choose.focus();
  });
}

function connectAdding() {
  onClick(ui.choose, () => ui.file.click());
  onClick(ui.addImage, () => ui.file.click());
  ui.file.addEventListener("change", () => {
    open(ui.file.files);
    ui.file.value = ""; // This lets the same file be chosen again.
  });
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs add a picture of the text that was copied.
    const isText = types.includes("text/rtf") && types.includes("text/plain");
    if (!files.length || isText) return;
    event.preventDefault();
    open(files);
  });
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.add("dragging");
  });
  document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
  document.addEventListener("drop", (event) => {
    document.body.classList.remove("dragging");
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    open(event.dataTransfer.files);
  });
}

export function connectFiles() {
  onChange(showFiles);
  onChange(showRemovals);
  connectAdding();
  connectRemoving();
}
