// Has the server read the waiting files one after another, and then find their fields.
//
// An `item` is a file with its state, as library.js defines it. Its "fields" are the values that the model
// extracts from it for the user's JSON Schema.

import { stream } from "./api.js";
import { counted, report } from "./dom.js";
import { joinPages } from "./exporting.js";
import { changed, library, putFields, putPage } from "./library.js";
import { formatRanges, missingNumbers, readPages } from "./ranges.js";
import { describeFault, isAboutPassword } from "./wording.js";

let running = null; // This is {item, controller} while a file is under way.
let isAllowed = false;

export const isBusy = (item) => ["waiting", "reading", "extracting"].includes(item.state);

/** Nothing is read while the page asks for a key. */
export function allowReading(allowed) {
  isAllowed = allowed;
  readNext();
}

/** Names what a file's fields come from: the schema and the pages. */
function fieldsKey(item) {
  return JSON.stringify([library.schema, readPages(item).map((page) => page.page)]);
}

/** Gives the file's fields for the schema and the pages of the moment, if they have been found. */
export function currentFields(item) {
  return item.fields[fieldsKey(item)] ?? null;
}

export function findFieldsAgain(item) {
  putFields(item, fieldsKey(item), null);
  queue(item);
}

export function lacksFields(item) {
  return Boolean(library.schema) && readPages(item).length > 0 && !currentFields(item);
}

function setState(item, state, fault = "") {
  item.state = state;
  item.fault = fault;
  changed();
}

/** Ends the request that is under way, if it is about this file. */
function abortRequest(item) {
  if (running?.item === item) running.controller.abort();
}

/** Queues a file, to read the chosen pages that it lacks. One that is under way starts anew. */
export function queue(item) {
  abortRequest(item);
  item.remedy = "";
  setState(item, "waiting");
  readNext();
}

/** Queues a file, and with it all that failed only because the server was gone. */
export function resume(item) {
  const others = library.items.filter((other) => other !== item && other.remedy === "server");
  for (const each of [item, ...others]) queue(each);
}

/** Stops a file that is being removed, so that it goes on if it comes back. */
export function suspendReading(item) {
  abortRequest(item);
  if (isBusy(item)) item.state = "waiting";
}

export function stopReading(item) {
  abortRequest(item);
  if (isBusy(item)) setState(item, "stopped");
}

function request(item, fields, signal) {
  return stream("v1/documents", { file: item.file, password: item.password, ...fields }, signal);
}

/** Reads the wanted pages that the file lacks. `item.count` is 0 until the server has counted its pages. */
async function readMissingPages(item, signal) {
  const pages = item.count ? formatRanges(missingNumbers(item)) : item.range;
  if (item.count && !pages) return;
  setState(item, "reading");
  for await (const event of request(item, { pages: pages || null, images: true, save_pages: true }, signal)) {
    if (event.object === "document.start") item.count = event.page_count;
    if (event.object === "document.page") await putPage(item, event);
    changed();
  }
}

/** Extracts the file's fields. The request includes the pages that were read, so none is read again. */
async function findFields(item, signal) {
  setState(item, "extracting");
  const key = fieldsKey(item);
  const pages = readPages(item);
  const schema = library.schema;
  const fields = {
    schema: JSON.parse(schema),
    file_name: item.name,
    pages: formatRanges(pages.map((page) => page.page)),
    saved_pages: pages.map((page) => page.saved),
  };
  try {
    for await (const event of request(item, fields, signal)) {
      if (event.object !== "document.end") continue;
      const { fields: values, field_flags: flags, field_evidence: evidence, fields_csv: csv } = event;
      await putFields(item, key, { values, flags, evidence, csv, error: event.fields_error });
    }
  } catch (error) {
    if (error.param !== "schema") throw error;
    document.dispatchEvent(new CustomEvent("schema-refused", { detail: { schema, reason: error.message } }));
  }
}

async function read(item, signal) {
  await readMissingPages(item, signal);
  signal.throwIfAborted();
  // The user may change the schema while the fields are being found.
  while (lacksFields(item)) {
    await findFields(item, signal);
    signal.throwIfAborted();
  }
  const failedCount = missingNumbers(item).length;
  if (failedCount) setState(item, "failed", `${counted(failedCount, "page")} could not be read`);
  else setState(item, "read");
}

/**
 * Says what could mend a failure: "password" for the PDF's password, "server" for a server that works again,
 * or "none" for a file that cannot be opened. It gives "" for any other refusal of the request.
 */
function remedyFor(item, error) {
  if (isAboutPassword(error)) return "password";
  if (error.status !== 400 && error.status !== 413) return "server";
  const couldNotBeOpened = !item.count && !error.code;
  return couldNotBeOpened ? "none" : "";
}

function noteFailure(item, error) {
  if (error.status === 401) {
    report(error);
    setState(item, "waiting"); // It goes on with the new key.
    return;
  }
  item.remedy = remedyFor(item, error);
  setState(item, "failed", describeFault(error));
}

export async function readNext() {
  const item = library.items.find((one) => one.state === "waiting");
  if (!isAllowed || running || !item) return;
  const controller = new AbortController();
  running = { item, controller };
  try {
    await read(item, controller.signal);
  } catch (error) {
    // Whoever aborts a reading also sets the file's state.
    if (!controller.signal.aborted) noteFailure(item, error);
  }
  running = null;
  // This settles the headings, headers and footers, and has the Markdown ready for Copy.
  if (readPages(item).length) joinPages(item).catch(() => {});
  readNext();
}
