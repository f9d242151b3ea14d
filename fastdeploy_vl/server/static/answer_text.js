// Shows an answer's text, and draws the boxes that it names on its page.

import { element, percent, placed } from "./dom.js";
import { readReply } from "./grounding.js";
import { layerOf } from "./pages.js";

const COLOURS = ["#d62828", "#1d5fd1", "#18803c", "#8a3ffc", "#b45309", "#0b7a85", "#c2187a", "#5c6b00"];

function boxNodes(label, colour, box) {
  const nodes = [element("div", "box", "", { "--colour": colour, ...placed(box) })];
  if (!label) return nodes;
  const [left, top, right] = box;
  // A tag grows away from the nearer edge of the picture.
  const side = left <= 0.5 ? { left: percent(left) } : { right: percent(1 - right) };
  return [...nodes, element("span", "tag", label, { "--colour": colour, "--top": percent(top), ...side })];
}

/** Changes only the end that differs, so that a selection in the text stays. */
function updateText(textNode, wanted) {
  let same = 0;
  while (same < textNode.length && textNode.data[same] === wanted[same]) same++;
  textNode.replaceData(same, textNode.length, wanted.slice(same));
}

/** Brings `body` up to date with the turn's answer, and gives the faults in its boxes. */
export function showAnswerText(body, turn) {
  const { parts, problems } = readReply(turn.answer);
  const colours = new Map();
  const boxes = [];
  parts.forEach((part, index) => {
    if (typeof part === "string") {
      updateText(body.childNodes[index] ?? body.appendChild(new Text()), part);
      return;
    }
    const mark = body.childNodes[index] ?? body.appendChild(element("mark", ""));
    updateText(mark.firstChild ?? mark.appendChild(new Text()), part.label || "box");
    if (!colours.has(part.label)) colours.set(part.label, COLOURS[colours.size % COLOURS.length]);
    const colour = colours.get(part.label);
    mark.style.setProperty("--colour", colour);
    boxes.push(...part.boxes.flatMap((box) => boxNodes(part.label, colour, box)));
  });
  layerOf(turn.page, "answer-boxes")?.replaceChildren(...boxes);
  return problems;
}
