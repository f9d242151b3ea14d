// Starts the page, and asks for the API key.
//
// library.js holds all the state. Whatever changes it calls `changed`, and each view then brings itself up
// to date. The views are files.js, toolbar.js, pages.js, chat.js and fields.js. The requests are made in
// reading.js, exporting.js and answers.js.

import { apiKey, modelName, UNREACHABLE } from "./api.js";
import { connectChat } from "./chat.js";
import { onClick, onSubmit, report, ui } from "./dom.js";
import { connectFields } from "./fields.js";
import { connectFiles, filesOpened } from "./files.js";
import { changed } from "./library.js";
import { connectMarks } from "./marks.js";
import { connectPages } from "./pages.js";
import { allowReading } from "./reading.js";
import { connectToolbar } from "./toolbar.js";

function showWork(isShown) {
  for (const node of [ui.work, ui.files, ui.choose, ui.reset]) node.hidden = !isShown;
  ui.keyForm.hidden = isShown;
  allowReading(isShown);
}

function askForKey() {
  ui.error.textContent = apiKey.get() ? "The server refused this API key." : "";
  showWork(false);
  ui.key.focus();
}

async function connect() {
  await filesOpened();
  try {
    ui.model.textContent = await modelName();
    ui.error.textContent = "";
    ui.key.value = "";
  } catch (error) {
    report(error);
    if (error.status === 401) return;
  }
  // The work that was kept can be seen even if the server is down.
  showWork(true);
  ui.choose.focus();
  changed();
}

/** On a phone the panel lies over the page's foot, and scrolling must leave room for it. */
function connectPanel() {
  function showTab(showsFields) {
    ui.chat.hidden = showsFields;
    ui.fields.hidden = !showsFields;
    ui.chatTab.setAttribute("aria-pressed", !showsFields);
    ui.fieldsTab.setAttribute("aria-pressed", showsFields);
  }
  onClick(ui.chatTab, () => showTab(false));
  onClick(ui.fieldsTab, () => showTab(true));

  const noteHeight = () =>
    document.documentElement.style.setProperty("--panel-height", `${ui.panel.offsetHeight}px`);
  new ResizeObserver(noteHeight).observe(ui.panel);
}

onSubmit(ui.keyForm, () => {
  apiKey.set(ui.key.value);
  connect();
});
document.addEventListener("server-reached", () => {
  if (ui.error.textContent === UNREACHABLE) ui.error.textContent = "";
});
document.addEventListener("key-refused", askForKey);

connectPanel();
connectFiles();
connectToolbar();
connectPages();
connectMarks();
connectChat();
connectFields();
connect();
