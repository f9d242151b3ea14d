// The conversation about the selected file, and the form that asks.

import { showAnswerText } from "./answer_text.js";
import { answer, isAnswering, pictureOf, stopAnswer } from "./answers.js";
import { button, element, onClick, onSubmit, setText, ui } from "./dom.js";
import { filesOpened } from "./files.js";
import { changed, current, library, onChange } from "./library.js";
import { chosenPage, pageNode } from "./pages.js";
import { isBusy } from "./reading.js";

const ABOUT_A_FILE =
  /\b(image|picture|photo|page|document|file|scan|screenshot|pdf|chart|table|invoice)s?\b/i;
const NEAR_THE_END_PX = 40;

const shown = new Map(); // This has {node, state} for each turn on screen.
let shownItem = null;
let wasRefused = false; // The last question was not sent, and the reason shows for as long as it holds.

/** Says why a question cannot be sent now, if it cannot. */
function obstacle(item, page) {
  if (isAnswering(item)) return "Wait for this answer to end, or stop it.";
  if (page === null || pictureOf(item, page)) return "";
  if (isBusy(item)) return `Page ${page} has not been read yet. Ask when it shows.`;
  return `There is no picture of page ${page} to ask about. Read it, or choose another.`;
}

const pageToAskAbout = (item) => (item === library.unattached ? null : chosenPage(item));

function showChat() {
  const item = current();
  if (item !== shownItem) {
    shownItem = item;
    wasRefused = false;
    ui.noImage.hidden = true;
  }
  showTurns(item);

  const reason = wasRefused ? obstacle(item, pageToAskAbout(item)) : "";
  wasRefused = Boolean(reason);
  setText(ui.notAsked, reason);
  const hasChoice = ui.pages.children.length > 1;
  setText(
    ui.subject,
    hasChoice ? `About page ${chosenPage(item)}; click another, or press Enter on it.` : "",
  );

  if (document.activeElement === ui.stop && !isAnswering(item)) ui.question.focus();
  ui.stop.hidden = !isAnswering(item);
  ui.send.setAttribute("aria-disabled", isAnswering(item));
}

function showTurns(item) {
  const isPrefix = [...shown.keys()].every((turn, index) => turn === item.turns[index]);
  if (!isPrefix) {
    shown.clear();
    ui.turns.replaceChildren();
  }
  for (const turn of item.turns) {
    if (!shown.has(turn)) addTurn(turn);
    else if (shown.get(turn).state !== turn.state) showAnswer(turn);
  }
}

function addTurn(turn) {
  const node = element("div", "answer");
  node.append(element("p", "text"));
  shown.set(turn, { node, state: null });
  ui.turns.append(pageLabel(turn.page), element("p", "question", turn.question), node);
  showAnswer(turn);
  ui.turns.scrollTop = ui.turns.scrollHeight;
}

function pageLabel(number) {
  if (number === null) return element("p", "about", "Without an image");
  const label = element("p", "about");
  label.append(button(`Page ${number}`, () => pageNode(number)?.scrollIntoView()));
  return label;
}

/** Keeps the end in view, unless the reader has scrolled up. */
function showAnswer(turn) {
  const entry = shown.get(turn);
  if (!entry) return; // Another file is shown.
  const isAtEnd = ui.turns.scrollHeight - ui.turns.scrollTop - ui.turns.clientHeight < NEAR_THE_END_PX;
  const { node } = entry;
  entry.state = turn.state;
  const problems = showAnswerText(node.firstChild, turn);
  node.classList.toggle("broken", turn.state === "broken");
  if (turn.state === "running") {
    node.setAttribute("aria-busy", "true");
  } else {
    node.removeAttribute("aria-busy");
    node.append(...[...problems, ...turn.notes].map((note) => element("p", "note", note)));
    if (turn.state === "broken") node.append(button("Retry", () => retry(turn, false)));
    if (turn.mayFitAlone) node.append(button("Retry without the earlier turns", () => retry(turn, true)));
  }
  if (isAtEnd) ui.turns.scrollTop = ui.turns.scrollHeight;
}

function refuse() {
  wasRefused = true;
  changed();
}

function retry(turn, alone) {
  const item = current();
  if (obstacle(item, turn.page)) return refuse();
  // An answer that was only cut off stays, in case the next one is no better.
  if (turn.state === "broken") item.turns.splice(item.turns.indexOf(turn), 1);
  ui.question.focus();
  answer(item, { question: turn.question, page: turn.page, alone }, showAnswer);
}

/** Tells whether to warn that there is no image. After the first time, only if the question speaks of one. */
function needsImage(item, question) {
  return item === library.unattached && (!item.turns.length || ABOUT_A_FILE.test(question));
}

async function ask({ withoutImage = false } = {}) {
  await filesOpened();
  const item = current();
  const question = ui.question.value.trim();
  const page = pageToAskAbout(item);
  if (!question) return;
  if (obstacle(item, page)) return refuse();
  ui.noImage.hidden = withoutImage || !needsImage(item, question);
  if (!ui.noImage.hidden) return;

  ui.error.textContent = "";
  ui.question.value = "";
  ui.question.focus();
  answer(item, { question, page }, showAnswer);
}

export function connectChat() {
  onChange(showChat);
  ui.question.value ||= sessionStorage.getItem("question") ?? "";
  addEventListener("pagehide", () => sessionStorage.setItem("question", ui.question.value));
  onSubmit(ui.ask, ask);
  onClick(ui.askAnyway, () => ask({ withoutImage: true }));
  onClick(ui.stop, () => stopAnswer(current()));
  ui.question.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    ask();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) stopAnswer(current());
  });
}
