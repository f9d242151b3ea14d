// Shortens the names of files so that they can still be told apart.

const MAX_LETTERS = 28;
const HEAD_LETTERS = 8; // A shortened name keeps its start,
const LEAD_LETTERS = 8; // and this many letters before the place where it first differs from another.

function sharedLength(letters, other) {
  let length = 0;
  while (length < letters.length && letters[length] === other[length]) length++;
  return length;
}

function shortName(name, names) {
  const letters = [...name];
  if (letters.length <= MAX_LETTERS) return name;
  const others = names.filter((other) => other !== name);
  const differsAt = Math.max(0, ...others.map((other) => sharedLength(letters, [...other])));
  const slice = (start, end) => letters.slice(start, end).join("");
  if (differsAt < HEAD_LETTERS + LEAD_LETTERS) {
    return `${slice(0, MAX_LETTERS - HEAD_LETTERS)}…${slice(-HEAD_LETTERS)}`;
  }

  const room = MAX_LETTERS - HEAD_LETTERS;
  const start = Math.min(differsAt - LEAD_LETTERS, letters.length - room);
  const ending = start + room < letters.length ? "…" : "";
  return `${slice(0, HEAD_LETTERS)}…${slice(start, start + room)}${ending}`;
}

/** Gives a different label for each name. Those that would still be equal get a number. */
export function labelsFor(names) {
  const counts = new Map();
  return names.map((name) => {
    const label = shortName(name, names);
    const count = (counts.get(label) ?? 0) + 1;
    counts.set(label, count);
    return count === 1 ? label : `${label} (${count})`;
  });
}
