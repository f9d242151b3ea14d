// Has the server read the waiting files one after another, and gives out the results.

import { stream } from "./api.js";
import { element, onSubmit, report, ui } from "./dom.js";
import { addPage, library, save, setMarkdown } from "./library.js";
import { showPage } from "./pages.js";

let running = null; // {item, controller}

const inOrder = (item) => [...item.pages.values()].sort((a, b) => a.page - b.page);
const finished = (item) => inOrder(item).filter((page) => !page.error);
const missing = (item) => Array.from({ length: item.count }, (_, i) => i + 1).filter((n) => item.pages.get(n)?.error ?? !item.pages.has(n));
const counted = (count) => `${count} page${count === 1 ? "" : "s"}`;

export function showState() {
  for (const node of ui.files.children) node.dataset.state = library.items.find((item) => item.id === node.dataset.id)?.state;
  const item = library.selected;
  ui.tools.hidden = !item;
  ui.invitation.hidden = Boolean(item);
  ui["password-form"].hidden = !item?.fault.includes("encrypted");
  if (!item) return;
  const pages = finished(item);
  const flagged = pages.filter((page) => page.problems.length).length;
  const busy = item.state === "waiting" || item.state === "reading";
  const share = item.count ? `${pages.length} of ${counted(item.count)} read` : "";
  const words = { waiting: "Waiting", reading: "Reading", stopped: "Stopped", failed: item.fault }[item.state];
  ui.status.textContent = [words, share, flagged && `${flagged} to check`].filter(Boolean).join(" · ");
  ui.status.classList.toggle("failed", item.state === "failed");
  if (item.count > 1) Object.assign(ui.progress, { max: item.count, value: pages.length });
  else ui.progress.removeAttribute("value");
  ui.progress.hidden = ui.cancel.hidden = !busy;
  ui.resume.hidden = busy || !item.file || (item.count > 0 && !missing(item).length);
  ui.resume.textContent = pages.length ? "Read the rest" : "Read again";
  for (const name of ["copy", "save-markdown", "save-json"]) ui[name].hidden = !pages.length;
}

function setState(item, state, fault = "") {
  Object.assign(item, { state, fault });
  save();
  showState();
}

export async function readWaiting() {
  const item = library.items.find((one) => one.state === "waiting");
  if (running || !item) return;
  const controller = new AbortController();
  const whole = !finished(item).length;
  running = { item, controller };
  setState(item, "reading");
  try {
    const fields = { file: item.file, images: true, password: item.password, pages: whole ? null : missing(item).join() };
    if (whole || fields.pages) {
      for await (const event of stream("v1/documents", fields, controller.signal)) {
        if (event.object === "document.start") item.count = event.page_count;
        if (event.object === "document.end") await setMarkdown(item, whole ? event.markdown : null);
        if (event.object === "document.page") {
          await addPage(item, event);
          if (item === library.selected) showPage(item.isPicture ? { image: item.file, ...event } : event);
        }
        showState();
      }
    }
    if (missing(item).length) setState(item, "failed", `${counted(missing(item).length)} could not be read`);
    else setState(item, "read");
  } catch (error) {
    if (error.status === 401) {
      running = null;
      setState(item, "waiting"); // for the new key
      return report(error);
    }
    if (controller.signal.aborted) setState(item, "stopped");
    else setState(item, "failed", error.message.replace("give its password with --password", "it needs its password"));
  }
  running = null;
  readWaiting();
}

export function stopReading(item) {
  if (running?.item === item) running.controller.abort();
  else if (item.state === "waiting") setState(item, "stopped");
}

function resume() {
  setState(library.selected, "waiting");
  ui.cancel.focus();
  readWaiting();
}

/** The server's, which joins what page breaks part, if it read all pages in one go. */
function markdownOf(item) {
  const text = (number) => item.pages.get(number)?.markdown ?? `<!-- page ${number} could not be read -->`;
  return item.markdown ?? `${Array.from({ length: item.count }, (_, i) => text(i + 1)).filter(Boolean).join("\n\n")}\n`;
}

function download(suffix, type, text) {
  const link = element("a", "");
  link.href = URL.createObjectURL(new Blob([text], { type }));
  link.download = library.selected.name.replace(/(\.\w+)?$/, suffix);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

ui.cancel.addEventListener("click", () => {
  stopReading(library.selected);
  ui.remove.focus();
});
ui.resume.addEventListener("click", resume);
onSubmit(ui["password-form"], () => {
  library.selected.password = ui.password.value;
  ui.password.value = "";
  resume();
});
// Not with navigator.clipboard, which plain HTTP to another host lacks.
ui.copy.addEventListener("click", () => {
  const fill = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", markdownOf(library.selected));
    ui.status.textContent = "The Markdown is copied.";
  };
  document.addEventListener("copy", fill);
  document.execCommand("copy");
  document.removeEventListener("copy", fill);
});
ui["save-markdown"].addEventListener("click", () => download(".md", "text/markdown", markdownOf(library.selected)));
ui["save-json"].addEventListener("click", () => {
  const result = { source: library.selected.name, page_count: library.selected.count, pages: inOrder(library.selected) };
  const plain = (key, value) => (["image", "html", "object"].includes(key) ? undefined : value);
  download(".json", "application/json", JSON.stringify(result, plain, 1));
});
