// The selected file's fields, each in a list and marked on its page.

import { button, counted, element, notify, onClick, placedOnPage, setText, ui } from "./dom.js";
import { downloadFields } from "./exporting.js";
import { library, onChange } from "./library.js";
import { select } from "./marks.js";
import { layerOf, pageNode } from "./pages.js";
import { readPages } from "./ranges.js";
import { currentFields, findFieldsAgain, isBusy } from "./reading.js";
import { connectSchema } from "./schema.js";
import { describeEvidence, sentence } from "./wording.js";

const WHOLE_RECORD = "*"; // A flag under this path is about all the fields.

let shownFields = null;

/** Yields [path, value] for every value, with paths such as `items.0.amount`. */
function* entriesOf(value, path, flags) {
  const members = value !== null && typeof value === "object" ? Object.entries(value) : null;
  // A list or an object has a line of its own only if it is empty or flagged.
  if (path && (!members?.length || Object.hasOwn(flags, path))) yield [path, value];
  for (const [name, member] of members ?? [])
    yield* entriesOf(member, path ? `${path}.${name}` : name, flags);
}

/** Also gives the fields that were left out of the record, but are flagged. */
function allEntries({ values, flags }) {
  const entries = new Map(entriesOf(values, "", flags));
  for (const path of Object.keys(flags)) {
    if (path !== WHOLE_RECORD && !entries.has(path)) entries.set(path, null);
  }
  return [...entries];
}

function describeValue(value) {
  if (value === null || value === "") return "not found";
  if (Array.isArray(value)) return counted(value.length, "item");
  return typeof value === "object" ? "" : String(value);
}

const own = (object, path) => (Object.hasOwn(object, path) ? object[path] : null);

/** Gives a field's line in the list, and draws its box. */
function makeField(item, fields, path, value) {
  const flag = own(fields.flags, path);
  const place = own(fields.evidence, path);
  const line = element("li", "field");
  line.classList.toggle("doubtful", Boolean(flag));
  const box = place?.box ? drawBox(item, path, place, line) : null;

  const heading = place ? button("", () => reveal(line, box, place.page)) : element("div", "");
  heading.append(element("span", "path", path), element("span", "value", describeValue(value)));
  line.append(heading);
  if (place) {
    const reasons = flag ? "" : describeEvidence(place);
    line.append(element("p", "note", [`Page ${place.page}`, reasons].filter(Boolean).join(", ")));
  }
  if (flag) line.append(element("p", "note", `Check it: ${flag}.`));
  return line;
}

function drawBox(item, path, place, line) {
  const box = element("div", "field-box", "", placedOnPage(place.box, item.pages.get(place.page)));
  box.dataset.path = path;
  box.title = path;
  box.classList.toggle("doubtful", line.matches(".doubtful"));
  box.addEventListener("click", () => {
    select(line, box);
    line.scrollIntoView({ block: "nearest" });
  });
  layerOf(place.page, "field-boxes")?.append(box);
  return box;
}

function reveal(line, box, number) {
  select(line, box);
  // The picture sticks to the top of the view, so its place is certain only once its page starts there.
  pageNode(number)?.scrollIntoView();
  box?.scrollIntoView({ block: "nearest" });
}

function describeState(item, fields) {
  if (!library.schema) return "";
  if (!item) return "Add a file, and its fields are found once it has been read.";
  if (fields?.error) return `The fields could not be found. ${sentence(fields.error)}`;
  if (item.state === "extracting") return "Finding the fields…";
  if (!fields && isBusy(item)) return "The fields are found once the pages have been read.";
  if (!fields && item.remedy === "password") return "Enter the PDF's password, and its fields are found.";
  if (!fields && item.state === "failed") return `This file has no fields. ${sentence(item.fault)}`;
  if (!fields) return "This file has no fields yet. Let its reading end, or choose the pages that matter.";

  const flaggedCount = Object.keys(fields.flags).filter((path) => path !== WHOLE_RECORD).length;
  const sentences = [];
  if (own(fields.flags, WHOLE_RECORD))
    sentences.push(`These come from only ${readPages(item).length} of the file's ${item.count} pages.`);
  if (flaggedCount) {
    sentences.push(
      `${counted(flaggedCount, "value")} to check, in amber. A value is flagged unless the document confirms it.`,
    );
  }
  sentences.push("Click a field to see it on its page.");
  return sentences.join(" ");
}

function showFields() {
  const item = library.selected;
  const fields = item && currentFields(item);
  setText(ui.fieldsStatus, describeState(item, fields));
  ui.retryFields.hidden = !fields?.error;
  ui.saveFields.hidden = !library.items.some((one) => currentFields(one)?.csv);
  if (fields === shownFields) return;

  shownFields = fields;
  for (const layer of ui.pages.querySelectorAll(".field-boxes")) layer.replaceChildren();
  const entries = fields?.values ? allEntries(fields) : [];
  ui.values.replaceChildren(...entries.map(([path, value]) => makeField(item, fields, path, value)));
}

function saveFields() {
  const csvs = library.items.map((item) => currentFields(item)?.csv).filter(Boolean);
  downloadFields(csvs);
  const fileCount = library.items.length;
  if (csvs.length < fileCount)
    notify(`It has ${csvs.length} of ${fileCount} files. The others have no fields yet.`);
}

export function connectFields() {
  connectSchema();
  onChange(showFields);
  onClick(ui.saveFields, saveFields);
  onClick(ui.retryFields, () => findFieldsAgain(library.selected));
}
