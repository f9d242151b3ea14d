// Which of a file's pages the user has chosen. The choice decides what is read, shown and exported.

const RANGE = /^(\d{1,9})(?:(-)(\d{1,9})?)?$/;

/** Reads text such as "1-3,7,9-" as pairs of a first and a last page. It gives null for any other text. */
export function parseRanges(text) {
  if (!text) return [[1, Infinity]];
  const ranges = [];
  for (const part of text.split(",")) {
    const match = RANGE.exec(part);
    if (!match) return null;
    const [, start, dash, end] = match;
    const first = Number(start);
    const last = dash ? Number(end ?? Infinity) : first;
    if (first < 1 || last < first) return null;
    ranges.push([first, last]);
  }
  return ranges;
}

/** Takes out what people type around the numbers: spaces, long dashes and a last comma. */
export function tidyRanges(text) {
  const joined = text.trim().replace(/\s*[-–—]\s*/g, "-");
  return joined
    .split(/[\s,;]+/)
    .filter(Boolean)
    .join(",");
}

/** Writes ascending numbers in that form. */
export function formatRanges(numbers) {
  const ranges = [];
  for (const number of numbers) {
    const previous = ranges.at(-1);
    if (previous?.last === number - 1) previous.last = number;
    else ranges.push({ first: number, last: number });
  }
  return ranges.map(({ first, last }) => (first === last ? `${first}` : `${first}-${last}`)).join(",");
}

export function chosenNumbers({ range, count }) {
  const ranges = parseRanges(range);
  const all = Array.from({ length: count }, (_, index) => index + 1);
  return all.filter((number) => ranges.some(([first, last]) => first <= number && number <= last));
}

/** Gives the chosen pages that the server has sent, those that failed included. */
export function shownPages(item) {
  return chosenNumbers(item)
    .map((number) => item.pages.get(number))
    .filter(Boolean);
}

export function readPages(item) {
  return shownPages(item).filter((page) => !page.error);
}

/** Gives the chosen pages that have failed, or have not come yet. */
export function missingNumbers(item) {
  return chosenNumbers(item).filter((number) => !item.pages.has(number) || item.pages.get(number).error);
}
