// DeepSeek-VL2's labelled boxes, by the grammar of models/deepseek_vl2/grounding.py.

const FAR_EDGE = 999;
const UNMARKED = String.raw`(?:(?!<\|/?(?:ref|det)\|>).)*`;
const FIND = new RegExp(
  String.raw`(?=<\|(?:ref|det)\|>)(?:<\|ref\|>(${UNMARKED})(?:<\|/ref\|>(?:\s*(?=<\|det\|>))?)?)?` +
    String.raw`(?:<\|det\|>(${UNMARKED})(?:<\|/det\|>)?)?`,
  "gs",
);
const ITEM = /\[[^\[\]]*\]|[^\[\],\s][^\[\]]*/g;
const BOX = /^\[\s*(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})\s*\]$/;

/** `parts` holds strings of prose and {label, boxes}. A box is four fractions of the picture. */
export function readReply(text) {
  const parts = [];
  const problems = [];
  let end = 0;
  for (const find of text.matchAll(FIND)) {
    const label = (find[1] ?? "").trim();
    const name = label || "no label";
    const items = find[2]?.match(ITEM) ?? [];
    const boxes = [];
    if (!items.length) problems.push(`${name}: no box was given`);
    for (const item of items) {
      const box = BOX.exec(item)
        ?.slice(1)
        .map((value) => value / FAR_EDGE);
      if (box && box[0] <= box[2] && box[1] <= box[3]) boxes.push(box);
      else problems.push(`${name}: ${item} is not a valid box`);
    }
    parts.push(text.slice(end, find.index), { label, boxes });
    end = find.index + find[0].length;
  }
  parts.push(text.slice(end));
  return { parts, problems };
}
