// Gives out a file's results. They are always made from the pages on screen, however those were read.

import { stream } from "./api.js";
import { counted, notify } from "./dom.js";
import { changed, library, putPage } from "./library.js";
import { chosenNumbers, readPages, shownPages } from "./ranges.js";

const DOWNLOAD_MS = 60_000; // A download's URL stays valid for this long.
const joins = new WeakMap(); // This has each item's last {saved, margins, result}.

/** Gives {markdown, tables}. The server joins what page breaks have parted, and reads nothing again. */
export function joinPages(item) {
  const saved = shownPages(item).map((page) => page.saved);
  const margins = library.exportsMargins;
  const last = joins.get(item);
  const hasSamePages =
    last?.saved.length === saved.length && last.saved.every((one, index) => one === saved[index]);
  if (hasSamePages && last.margins === margins) return last.result;

  const result = requestJoin(item, saved, margins);
  joins.set(item, { saved, margins, result });
  result.catch(() => joins.delete(item));
  return result;
}

async function requestJoin(item, saved, margins) {
  const sent = new Map(item.pages);
  const request = { saved_pages: saved, headers_footers: margins, tables: true };
  let end = null;
  for await (const event of stream("v1/documents", request)) {
    if (event.object === "document.page") await restructure(item, sent.get(event.page), event);
    if (event.object === "document.end") end = event;
  }
  changed();
  return end;
}

/** Only all pages together show which lines are running headers, so the page on screen is corrected. */
async function restructure(item, sentPage, { elements, markdown }) {
  const page = item.pages.get(sentPage.page);
  if (page.error || page.saved !== sentPage.saved) return;
  if (JSON.stringify(elements) !== JSON.stringify(page.elements))
    await putPage(item, { ...page, elements, markdown });
  else if (markdown !== page.markdown) await putPage(item, { ...page, markdown });
}

/** Gives the Markdown, and a sentence on what it lacks. */
async function markdownOf(item) {
  const pages = shownPages(item);
  const caveat = describeGaps(item);
  try {
    return { text: (await joinPages(item)).markdown, caveat };
  } catch {
    // The work must be saved even when the server is gone.
    const texts = pages.map((page) =>
      page.error ? `<!-- page ${page.page} could not be read -->` : page.markdown,
    );
    const text = `${texts.filter(Boolean).join("\n\n")}\n`;
    return {
      text,
      caveat: `${caveat} Without the server, each page stands as it was last exported, and none are joined.`,
    };
  }
}

function describeGaps(item) {
  const readCount = readPages(item).length;
  if (readCount === item.count) return "";
  const reason = readCount === chosenNumbers(item).length ? "that you chose" : "that have been read";
  return `It has the ${readCount} of ${counted(item.count, "page")} ${reason}.`;
}

function download(name, type, text) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type }));
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_MS);
}

const stemOf = (item) => item.name.replace(/\.\w+$/, "");

/** This does without navigator.clipboard, which plain HTTP to another host lacks. */
export async function copyMarkdown(item) {
  const { text, caveat } = await markdownOf(item);
  let isCopied = false;
  const fill = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
    isCopied = true;
  };
  document.addEventListener("copy", fill);
  document.execCommand("copy");
  document.removeEventListener("copy", fill);
  notify(isCopied ? `The Markdown is copied. ${caveat}`.trim() : "Nothing was copied. Press Copy again.");
}

export async function downloadMarkdown(item) {
  const { text, caveat } = await markdownOf(item);
  download(`${stemOf(item)}.md`, "text/markdown", text);
  if (caveat) notify(caveat.trim());
}

function pageJson({ object, image, saved, ...page }) {
  if (page.error) return page;
  return { ...page, elements: page.elements.map(({ html, ...element }) => element) };
}

export async function downloadJson(item, fields) {
  await joinPages(item).catch(() => {});
  const result = {
    source: item.name,
    page_count: item.count,
    fields: fields?.values,
    field_flags: fields?.flags,
    field_evidence: fields?.evidence,
    pages: shownPages(item).map(pageJson),
  };
  download(`${stemOf(item)}.json`, "application/json", JSON.stringify(result, null, 1));
  const caveat = describeGaps(item);
  if (caveat) notify(caveat);
}

export function downloadTable(item, number, csv) {
  download(`${stemOf(item)}-table-${number}.csv`, "text/csv", csv);
}

const BYTE_ORDER_MARK = "\ufeff"; // Excel reads a file as UTF-8 only if it starts with this.
const HEADER_ROW = /^\ufeff?((?:"(?:[^"]|"")*",?)+\r\n)/; // The server puts every name in quotes.

/** Joins the CSVs of several files, which have the same header and a row each. */
export function downloadFields(csvs) {
  const [, header] = HEADER_ROW.exec(csvs[0]);
  const text = header + csvs.map((csv) => csv.replace(HEADER_ROW, "")).join("");
  const isAscii = /^[\0-\x7f]*$/.test(text);
  download("fields.csv", "text/csv", isAscii ? text : BYTE_ORDER_MARK + text);
}
