// One conversation about one picture.

import { modelName, streamReply } from "./api.js";
import { readReply } from "./grounding.js";
import { readPicture } from "./picture.js";

const COLOURS = ["#d62828", "#1d5fd1", "#18803c", "#8a3ffc", "#b45309", "#0b7a85", "#c2187a", "#5c6b00"];
const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));

let picture = null;
let opening = Promise.resolve(); // files are opened in turn, and a question waits for them
let messages = [];
let running = null; // the AbortController of the answer in progress

function element(tag, className, text = "", style = {}) {
  const node = Object.assign(document.createElement(tag), { className, textContent: text });
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  return node;
}

function showError(error) {
  ui.error.textContent = error.message;
  if (error.status !== 401) return;
  ui.error.textContent = ui.key.value ? "The server refused this API key." : "This server needs an API key.";
  ui["key-form"].hidden = false;
  ui.key.focus();
}

async function connect() {
  try {
    ui.model.textContent = await modelName(ui.key.value);
    ui.error.textContent = "";
    ui["key-form"].hidden = true;
    ui.question.focus();
  } catch (error) {
    showError(error);
  }
}

function setRunning(controller) {
  if (document.activeElement === ui.send || document.activeElement === ui.stop) ui.question.focus();
  running = controller;
  ui.send.hidden = Boolean(running);
  ui.stop.hidden = !running;
}

function startOver(next, name = "") {
  running?.abort();
  setRunning(null);
  picture = next;
  messages = [];
  for (const node of [ui.turns, ui.boxes, ui.error, ui.caption]) node.replaceChildren();
  ui.frame.hidden = !picture;
  ui.invitation.hidden = Boolean(picture);
  if (picture) {
    Object.assign(ui.picture, { src: picture.url, alt: name });
    ui.frame.style.setProperty("--ratio", picture.width / picture.height);
    ui.caption.textContent = `${name} · ${picture.width} × ${picture.height}`;
  }
  ui.question.focus();
}

function open(file) {
  opening = opening.then(async () => {
    try {
      startOver(await readPicture(file), file.name);
    } catch {
      showError(new Error(`This browser cannot open ${file.name} as an image. Try PNG, JPEG or WebP.`));
    }
  });
}

function boxNodes(label, colour, [left, top, right, bottom]) {
  const percent = (fraction) => `${100 * fraction}%`;
  const size = { width: percent(right - left), height: percent(bottom - top) };
  const box = element("div", "box", "", { "--colour": colour, left: percent(left), top: percent(top), ...size });
  const side = left <= 0.5 ? { left: percent(left) } : { right: percent(1 - right) };
  const tag = element("span", "tag", label, { "--colour": colour, "--top": percent(top), ...side });
  return label ? [box, tag] : [box];
}

/** Shows the text so far and its boxes, and returns its problems. */
function showAnswer(node, text) {
  const { parts, problems } = readReply(text);
  const colours = new Map();
  const prose = new DocumentFragment();
  const boxes = new DocumentFragment();
  for (const part of parts) {
    if (typeof part === "string") {
      prose.append(part);
      continue;
    }
    if (!colours.has(part.label)) colours.set(part.label, COLOURS[colours.size % COLOURS.length]);
    const colour = colours.get(part.label);
    prose.append(element("mark", "", part.label || "box", { "--colour": colour }));
    for (const box of part.boxes) boxes.append(...boxNodes(part.label, colour, box));
  }
  node.replaceChildren(prose);
  ui.boxes.replaceChildren(boxes);
  return problems;
}

/** Keeps the end in view, unless the reader has scrolled up. */
function following(change) {
  const atEnd = ui.turns.scrollHeight - ui.turns.scrollTop - ui.turns.clientHeight < 40;
  change();
  if (atEnd) ui.turns.scrollTop = ui.turns.scrollHeight;
}

async function ask() {
  await opening;
  const question = ui.question.value.trim();
  if (running || !question) return;
  const image = picture && !messages.length ? [{ type: "image_url", image_url: { url: picture.url } }] : [];
  const asked = [...messages, { role: "user", content: [...image, { type: "text", text: question }] }];
  const bubble = element("p", "question", question);
  const answer = element("div", "answer");
  const body = answer.appendChild(element("p", "text"));
  const controller = new AbortController();
  answer.setAttribute("aria-busy", "true");
  ui.turns.append(bubble, answer);
  ui.turns.scrollTop = ui.turns.scrollHeight;
  ui.question.value = ui.error.textContent = "";
  setRunning(controller);

  let text = "";
  let problems = [];
  let ending = null;
  let failure = null;
  try {
    for await (const choice of streamReply(asked, ui.key.value, controller.signal)) {
      if (controller.signal.aborted) break;
      text = (text + (choice.delta.content ?? "")).replace(/^ +/, "");
      following(() => (problems = showAnswer(body, text)));
      if (choice.finish_reason === "length") ending = "Cut off: the model's context is full.";
    }
  } catch (error) {
    if (!controller.signal.aborted) failure = error;
  }
  if (running !== controller) return; // the conversation was started over
  setRunning(null);
  answer.removeAttribute("aria-busy");
  if (controller.signal.aborted) ending = "Stopped.";
  if (failure) ending = "Not finished.";
  if (!text && (failure || controller.signal.aborted)) {
    // Nothing came, so the question can be edited and asked again.
    bubble.remove();
    answer.remove();
    ui.question.value ||= question;
  } else {
    messages = [...asked, { role: "assistant", content: text }];
    const notes = [...problems, ending ?? (text ? null : "The answer is empty.")].filter(Boolean);
    following(() => notes.forEach((note) => answer.append(element("p", "note", note))));
  }
  if (failure) showError(failure);
}

for (const [form, action] of [[ui.ask, ask], [ui["key-form"], connect]]) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}
ui.question.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask();
});
ui.stop.addEventListener("click", () => running?.abort());
ui.reset.addEventListener("click", () => startOver(null));
ui.choose.addEventListener("click", () => ui.file.click());
ui.file.addEventListener("change", () => {
  if (ui.file.files.length) open(ui.file.files[0]);
  ui.file.value = ""; // so the same file can be chosen again
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});
document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs add a picture of the text that was copied.
  if (!files.length || (types.includes("text/rtf") && types.includes("text/plain"))) return;
  event.preventDefault();
  open(files[0]);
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
  open(event.dataTransfer.files[0]);
});

connect();
