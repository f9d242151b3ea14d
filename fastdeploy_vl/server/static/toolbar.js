// The selected file's state, and the controls that read it and export it.

import { button, counted, element, onClick, onSubmit, report, setText, ui } from "./dom.js";
import { copyMarkdown, downloadJson, downloadMarkdown, downloadTable, joinPages } from "./exporting.js";
import { changed, library, onChange } from "./library.js";
import { chosenNumbers, formatRanges, missingNumbers, parseRanges, readPages, tidyRanges } from "./ranges.js";
import { currentFields, isBusy, lacksFields, queue, resume, stopReading } from "./reading.js";

const STATE_WORDS = {
  waiting: "Waiting",
  reading: "Reading",
  extracting: "Finding the fields",
  stopped: "Stopped",
};

let shownItem = null;
let tablesKey = ""; // This says which pages the open list of tables was made from.

const isReadable = (item) => Boolean(item.file) && item.remedy !== "none";
const needsPassword = (item) => item.remedy === "password";

function describeState(item) {
  const pages = readPages(item);
  const parts = [item.state === "failed" ? item.fault : STATE_WORDS[item.state]];
  if (item.count) {
    const noun = item.range ? "chosen page" : "page";
    parts.push(`${pages.length} of ${counted(chosenNumbers(item).length, noun)} read`);
  }
  if (item.count && item.range) parts.push(`${item.count} in the file`);
  const flaggedCount = pages.filter((page) => page.problems.length).length;
  if (flaggedCount) parts.push(`${flaggedCount} to check`);
  return parts.filter(Boolean).join(" · ");
}

function showToolbar() {
  const item = library.selected;
  const isNewItem = item !== shownItem;
  shownItem = item;
  ui.tools.hidden = !item;
  ui.invitation.hidden = Boolean(item);
  if (!item) return;

  setText(ui.name, item.name);
  setText(ui.status, describeState(item));
  ui.status.classList.toggle("failed", item.state === "failed");
  if (isNewItem) {
    ui.range.value = item.range;
    ui.range.setCustomValidity("");
    ui.password.value = "";
  }
  ui.rangeForm.hidden = !isReadable(item) || item.isPicture || item.count === 1;
  ui.exports.hidden = !readPages(item).length;
  ui.margins.checked = library.exportsMargins;
  if (tablesKey !== keyOfPages(item)) showTables(false);
  showProgress(item);
  showPasswordForm(item, isNewItem);
}

function showProgress(item) {
  const readCount = readPages(item).length;
  const chosenCount = chosenNumbers(item).length;
  if (chosenCount > 1 && item.state !== "extracting") {
    ui.progress.max = chosenCount;
    ui.progress.value = readCount;
  } else {
    ui.progress.removeAttribute("value");
  }

  const hadFocus = document.activeElement === ui.cancel || document.activeElement === ui.resume;
  const lacksPages = !item.count || missingNumbers(item).length > 0;
  ui.progress.hidden = !isBusy(item);
  ui.cancel.hidden = !isBusy(item);
  ui.resume.hidden =
    isBusy(item) || !isReadable(item) || needsPassword(item) || !(lacksPages || lacksFields(item));
  if (lacksPages) setText(ui.resume, readCount ? "Read the rest" : "Read");
  else setText(ui.resume, "Go on");
  // Cancel and its opposite hand the focus to each other, and never to Remove.
  if (hadFocus) {
    const isShown = (node) => node.offsetParent !== null;
    const next = [ui.cancel, ui.resume, ui.copy].find(isShown);
    next?.focus({ preventScroll: true });
  }
}

function showPasswordForm(item, isNewItem) {
  const appears = needsPassword(item) && (ui.passwordForm.hidden || isNewItem);
  ui.passwordForm.hidden = !needsPassword(item);
  const focused = document.activeElement;
  const isTyping = focused.matches("textarea, #range") && focused.value !== "";
  if (appears && !isTyping) ui.password.focus();
}

function chooseRange() {
  const item = library.selected;
  const range = tidyRanges(ui.range.value);
  let fault = "";
  if (!parseRanges(range)) fault = "Give pages as 1-3,7 or 9-, counted from 1. Leave it empty for all.";
  else if (item.count && !chosenNumbers({ ...item, range }).length)
    fault = `The file ends at page ${item.count}.`;
  ui.range.setCustomValidity(fault);
  if (!ui.range.reportValidity()) return;

  ui.range.value = range;
  item.range = range;
  queue(item);
}

function keyOfPages(item) {
  return `${item.id} ${formatRanges(readPages(item).map((page) => page.page))}`;
}

function showTables(isShown) {
  ui.tables.hidden = !isShown;
  ui.showTables.setAttribute("aria-expanded", isShown);
}

async function toggleTables() {
  if (!ui.tables.hidden) return showTables(false);
  ui.error.textContent = "";
  const item = library.selected;
  const key = keyOfPages(item);
  const { tables } = await joinPages(item);
  if (item !== library.selected) return;

  const nodes = tables.map(({ pages, csv }, index) => {
    const place = `${pages.length > 1 ? "pages" : "page"} ${formatRanges(pages)}`;
    return button(`↓ Table ${index + 1}, ${place}`, () => downloadTable(item, index + 1, csv));
  });
  const note = element("span", "note", tables.length ? "As CSV:" : "No table was found on these pages.");
  ui.tables.replaceChildren(note, ...nodes);
  tablesKey = key;
  showTables(true);
}

export function connectToolbar() {
  onChange(showToolbar);
  onClick(ui.cancel, () => stopReading(library.selected));
  onClick(ui.resume, () => resume(library.selected));
  onSubmit(ui.rangeForm, chooseRange);
  ui.range.addEventListener("input", () => ui.range.setCustomValidity(""));
  onSubmit(ui.passwordForm, () => {
    library.selected.password = ui.password.value;
    ui.password.value = "";
    queue(library.selected);
    ui.cancel.focus();
  });
  ui.margins.addEventListener("change", () => {
    library.exportsMargins = ui.margins.checked;
    changed();
    joinPages(library.selected).catch(() => {});
  });
  onClick(ui.copy, () => copyMarkdown(library.selected));
  onClick(ui.saveMarkdown, () => downloadMarkdown(library.selected));
  onClick(ui.saveJson, () => downloadJson(library.selected, currentFields(library.selected)));
  onClick(ui.showTables, () => toggleTables().catch(report));
}
