// Starts the page: the key, the list of files, and the ways to add one.

import { apiKey, modelName } from "./api.js";
import { connectChat, showConversation, stopAnswer } from "./chat.js";
import { button, onSubmit, report, ui } from "./dom.js";
import { add, library, remove, restore, save } from "./library.js";
import { showPages } from "./pages.js";
import { readFile } from "./picture.js";
import { readWaiting, showState, stopReading } from "./reading.js";

let opening = restore(); // files are opened in turn, and a question waits for them

function showFiles() {
  const focused = ui.files.contains(document.activeElement);
  ui.files.replaceChildren(
    ...library.items.map((item) => {
      const node = Object.assign(button(item.name, () => select(item)), { title: item.name });
      node.dataset.id = item.id;
      node.setAttribute("aria-current", item === library.selected);
      return node;
    }),
  );
  if (focused) ui.files.querySelector('[aria-current="true"]')?.focus();
  showState();
}

function select(item) {
  library.selected = item;
  save();
  showPages(item);
  showConversation();
  showFiles();
}

/** The first of them is shown. */
function open(files) {
  ui.error.textContent = "";
  [...files].forEach((file, index) => {
    opening = opening.then(async () => {
      try {
        const item = await add(file.name, ...(await readFile(file)));
        select(index ? library.selected : item);
      } catch {
        report(new Error(`${file.name} cannot be opened. If it is a folder, drop the files that are in it.`));
      }
      if (!ui.work.hidden) readWaiting();
    });
  });
}

function discard(items) {
  for (const item of items) {
    stopReading(item);
    stopAnswer(item);
    remove(item);
  }
  ui.error.textContent = "";
  select(library.items.at(-1) ?? null);
  ui.choose.focus();
}

function showWork(shown) {
  ui.work.hidden = ui.files.hidden = ui.choose.hidden = ui.reset.hidden = !shown;
  ui["key-form"].hidden = shown;
}

function askForKey() {
  ui.error.textContent = apiKey.get() ? "The server refused this API key." : "";
  showWork(false);
  ui.key.focus();
}

async function connect() {
  await opening;
  try {
    ui.model.textContent = await modelName();
    ui.error.textContent = ui.key.value = "";
  } catch (error) {
    if (error.status === 401) return askForKey();
    report(error); // the work that was kept can still be seen
  }
  showWork(true);
  select(library.selected);
  ui.choose.focus();
  readWaiting();
}

onSubmit(ui["key-form"], () => {
  apiKey.set(ui.key.value);
  connect();
});
document.addEventListener("key-refused", askForKey);
for (const node of [ui.choose, ui["add-image"]]) node.addEventListener("click", () => ui.file.click());
ui.file.addEventListener("change", () => {
  open(ui.file.files);
  ui.file.value = ""; // so the same file can be chosen again
});
// A double-click's second click would land on the next file, or on the button that has taken this one's place.
ui.tools.addEventListener("click", (event) => event.detail > 1 && event.stopPropagation(), { capture: true });
ui.remove.addEventListener("click", () => discard([library.selected]));
ui.reset.addEventListener("click", () => {
  if (library.items.length && !confirm("Remove all files and conversations?")) return;
  stopAnswer();
  library.unattached = { turns: [] };
  discard(library.items);
});
document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs add a picture of the text that was copied.
  if (!files.length || (types.includes("text/rtf") && types.includes("text/plain"))) return;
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

connectChat(() => opening);
connect();
