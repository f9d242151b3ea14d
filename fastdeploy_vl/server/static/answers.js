// Asks the model about a page.
//
// A turn is {question, page, answer, state, notes}. Its `page` is null if it had no image, and its state is
// running, whole or broken. The model gets one picture, and only the whole turns about that same picture.
// With two pictures in a conversation, it would answer from either.

import { stream } from "./api.js";
import { report } from "./dom.js";
import { changed } from "./library.js";

const controllers = new WeakMap(); // Each file may have one answer under way.

export const isAnswering = (item) => controllers.has(item);

export function stopAnswer(item) {
  controllers.get(item)?.abort();
}

/** Gives the picture that the model gets: the original, unless the page is shown turned. */
export function pictureOf(item, number) {
  if (number === null) return null;
  const page = item.pages.get(number);
  return item.isPicture && !page?.rotation ? item.file : page?.image;
}

function messagesFor(picture, history, question) {
  const asked = (text) => ({ role: "user", content: [{ type: "text", text }] });
  const messages = history.flatMap((turn) => [
    asked(turn.question),
    { role: "assistant", content: turn.answer },
  ]);
  messages.push(asked(question));
  if (picture) messages[0].content.unshift({ type: "image_url", image_url: { url: picture } });
  return messages;
}

/** Both engines say this in words, and have no code for it in common. */
const isTooLong = (error) => error.status === 413 || (error.status === 400 && /too long/.test(error.message));

async function receive(item, turn, history, signal, showText) {
  const messages = messagesFor(pictureOf(item, turn.page), history, turn.question);
  for await (const event of stream("v1/chat/completions", { messages, temperature: 0 }, signal)) {
    const [choice] = event.choices;
    turn.answer = (turn.answer + (choice.delta.content ?? "")).replace(/^ +/, "");
    if (choice.finish_reason === "length") {
      turn.notes.push("Cut off: the model's context is full.");
      turn.mayFitAlone = history.length > 0;
    }
    showText();
  }
}

/** Leaves out the oldest turns until the rest fits. That holds for this question alone. */
async function receiveFitting(item, turn, history, signal, showText) {
  let kept = history;
  for (;;) {
    try {
      await receive(item, turn, kept, signal, showText);
      break;
    } catch (error) {
      if (!isTooLong(error) || !kept.length) throw error;
      kept = kept.slice(Math.ceil(kept.length / 2));
    }
  }
  if (kept.length < history.length) {
    turn.notes.push("The context was full, so this answer was given without the oldest turns.");
  }
}

function describeFailure(error, signal) {
  if (signal.aborted) return "Stopped.";
  if (isTooLong(error)) return "This question, with its page, is too long for the model. Ask a shorter one.";
  return `Not finished: ${error.message}`;
}

/** Adds a turn and fills in its answer. `showText` is called with the turn whenever its text has grown. */
export async function answer(item, { question, page, alone = false }, showText) {
  const isHistory = (earlier) => earlier.state === "whole" && earlier.page === page;
  const history = alone ? [] : item.turns.filter(isHistory);
  const turn = { question, page, answer: "", state: "running", notes: [] };
  const controller = new AbortController();
  item.turns.push(turn);
  controllers.set(item, controller);
  changed();
  try {
    await receiveFitting(item, turn, history, controller.signal, () => showText(turn));
    turn.state = "whole";
    if (!turn.answer) turn.notes.push("The answer is empty.");
  } catch (error) {
    if (error.status === 401) report(error);
    turn.state = "broken";
    turn.notes.push(describeFailure(error, controller.signal));
  }
  controllers.delete(item);
  changed();
}
