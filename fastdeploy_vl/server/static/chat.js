// Questions about the selected file.
//
// A turn is {question, page, answer, state, notes}. Its state is running, whole or broken. Only whole turns
// are history, unless they are `dropped` for lack of room.

import { stream } from "./api.js";
import { button, element, onSubmit, percent, placed, report, ui } from "./dom.js";
import { readReply } from "./grounding.js";
import { current, library, save } from "./library.js";
import { chosenPage, foundLayer } from "./pages.js";

const COLOURS = ["#d62828", "#1d5fd1", "#18803c", "#8a3ffc", "#b45309", "#0b7a85", "#c2187a", "#5c6b00"];
const ABOUT_A_FILE = /\b(image|picture|photo|page|document|file|scan|screenshot|pdf|chart|table|invoice)s?\b/i;
const nodes = new WeakMap(); // each turn's answer
let running = null; // {item, controller}

/** The picture that the model gets: the original, unless the page is shown turned. */
function pictureOf(item, number) {
  const page = item.pages?.get(number);
  return item.isPicture && !page?.rotation ? item.file : page?.image;
}

function messagesFor(item, turns) {
  let shown = null;
  return turns.flatMap((turn, index) => {
    const url = turn.page !== shown && pictureOf(item, turn.page);
    shown = turn.page;
    const question = { role: "user", content: [...(url ? [{ type: "image_url", image_url: { url } }] : []), { type: "text", text: turn.question }] };
    return index === turns.length - 1 ? [question] : [question, { role: "assistant", content: turn.answer }];
  });
}

function boxNodes(label, colour, box) {
  const side = box[0] <= 0.5 ? { left: percent(box[0]) } : { right: percent(1 - box[2]) };
  const tag = element("span", "tag", label, { "--colour": colour, "--top": percent(box[1]), ...side });
  return [element("div", "box", "", { "--colour": colour, ...placed(box) }), ...(label ? [tag] : [])];
}

/** Only adds to the text that is there, so that a selection stays. Returns the reply's problems. */
function showText(body, turn, item) {
  const { parts, problems } = readReply(turn.answer);
  const colours = new Map();
  const boxes = [];
  parts.forEach((part, index) => {
    const prose = typeof part === "string";
    const node = body.childNodes[index] ?? body.appendChild(prose ? new Text() : element("mark", ""));
    const [text, wanted] = prose ? [node, part] : [node.firstChild ?? node.appendChild(new Text()), part.label || "box"];
    let same = 0;
    while (same < text.length && text.data[same] === wanted[same]) same++;
    text.replaceData(same, text.length, wanted.slice(same));
    if (prose) return;
    if (!colours.has(part.label)) colours.set(part.label, COLOURS[colours.size % COLOURS.length]);
    node.style.setProperty("--colour", colours.get(part.label));
    boxes.push(...part.boxes.flatMap((box) => boxNodes(part.label, colours.get(part.label), box)));
  });
  if (item === current()) foundLayer(turn.page)?.replaceChildren(...boxes);
  return problems;
}

/** Keeps the end in view, unless the reader has scrolled up. */
function showTurn(item, turn) {
  const atEnd = ui.turns.scrollHeight - ui.turns.scrollTop - ui.turns.clientHeight < 40;
  const node = nodes.get(turn);
  const problems = showText(node.firstChild, turn, item);
  while (node.children.length > 1) node.lastChild.remove();
  node.classList.toggle("broken", turn.state === "broken");
  if (turn.state === "running") node.setAttribute("aria-busy", "true");
  else {
    node.removeAttribute("aria-busy");
    node.append(...[...problems, ...turn.notes].map((note) => element("p", "note", note)));
    if (turn.state === "broken") node.append(button("Retry", () => retry(item, turn)));
    if (turn.cutShort) node.append(button("Retry without the earlier turns", () => retry(item, turn, true)));
  }
  if (atEnd) ui.turns.scrollTop = ui.turns.scrollHeight;
}

function addTurn(item, turn) {
  const node = element("div", "answer");
  node.append(element("p", "text"));
  nodes.set(turn, node);
  ui.turns.append(element("p", "question", turn.question), node);
  showTurn(item, turn);
  ui.turns.scrollTop = ui.turns.scrollHeight;
}

export function showConversation() {
  ui.turns.replaceChildren();
  ui["no-image"].hidden = true;
  ui.subject.textContent = library.selected ? ui.subject.textContent : "";
  for (const turn of current().turns) addTurn(current(), turn);
}

function setRunning(next) {
  if (document.activeElement === ui.stop) ui.question.focus();
  running = next;
  ui.stop.hidden = !running;
  ui.send.setAttribute("aria-disabled", Boolean(running));
}

export function stopAnswer(item = running?.item) {
  if (running && running.item === item) running.controller.abort();
}

/** Leaves out the oldest turns until the rest fits. */
async function receive(item, turn, signal) {
  for (;;) {
    const history = item.turns.filter((one) => one.state === "whole" && !one.dropped);
    try {
      for await (const event of stream("v1/chat/completions", { messages: messagesFor(item, [...history, turn]), temperature: 0 }, signal)) {
        const [choice] = event.choices;
        turn.answer = (turn.answer + (choice.delta.content ?? "")).replace(/^ +/, "");
        if (choice.finish_reason === "length") {
          turn.notes.push("Cut off: the model's context is full. The next question makes room.");
          turn.cutShort = history.length > 0;
        }
        showTurn(item, turn);
      }
      return;
    } catch (error) {
      if (error.status !== 400 || !/too long|--max-images/.test(error.message) || !history.length) throw error;
      for (const old of history.slice(0, Math.ceil(history.length / 2))) old.dropped = true;
      turn.notes = ["The context was full, so the model no longer sees the oldest turns."];
    }
  }
}

async function answer(item, question, page) {
  const turn = { question, page, answer: "", state: "running", notes: [] };
  const controller = new AbortController();
  item.turns.push(turn);
  ui.error.textContent = "";
  setRunning({ item, controller });
  addTurn(item, turn);
  save();
  try {
    await receive(item, turn, controller.signal);
    turn.state = "whole";
    if (!turn.answer) turn.notes.push("The answer is empty.");
  } catch (error) {
    if (error.status === 401) report(error);
    turn.state = "broken";
    turn.notes.push(controller.signal.aborted ? "Stopped." : `Not finished: ${error.message}`);
  }
  setRunning(null);
  showTurn(item, turn);
  save();
}

function retry(item, turn, afresh = false) {
  if (running) return;
  item.turns.splice(item.turns.indexOf(turn), 1);
  if (afresh) for (const old of item.turns) old.dropped = true;
  showConversation();
  ui.question.focus();
  answer(item, turn.question, turn.page);
}

/** `opened` waits for the files that have been dropped. */
export function connectChat(opened) {
  async function ask(withoutImage = false) {
    await opened();
    const [item, question] = [current(), ui.question.value.trim()];
    if (running || !question) return;
    item.withoutImage ||= withoutImage;
    ui["no-image"].hidden = item !== library.unattached || withoutImage || (item.withoutImage && !ABOUT_A_FILE.test(question));
    if (!ui["no-image"].hidden) return;
    if (item !== library.unattached && !pictureOf(item, chosenPage())) {
      return report(new Error(`Page ${chosenPage()} has not been read yet. Ask when it shows.`));
    }
    ui.question.value = "";
    ui.question.focus();
    answer(item, question, chosenPage());
  }

  ui.question.value ||= sessionStorage.getItem("question") ?? "";
  addEventListener("pagehide", () => sessionStorage.setItem("question", ui.question.value));
  onSubmit(ui.ask, ask);
  ui["ask-anyway"].addEventListener("click", () => ask(true));
  ui.stop.addEventListener("click", () => stopAnswer());
  ui.question.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    ask();
  });
  document.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stopAnswer());
}
