// Puts the server's errors, and the values in its replies, into words for the user.

import { MAX_BODY_BYTES } from "./limits.js";

const ROOM_FOR_OPTIONS = 2000; // A request has this many bytes beside its file.
export const MAX_FILE_BYTES = Math.floor((MAX_BODY_BYTES - ROOM_FOR_OPTIONS) * 0.75); // Base64 adds a third.

const megabytes = (bytes) => `${Number((bytes / 1e6).toPrecision(3))} MB`;

export const TOO_LARGE =
  `The file is too large: this server takes up to ${megabytes(MAX_FILE_BYTES)}. ` +
  "Split it, or have the server started with a larger --max-body-bytes.";

const BY_CODE = {
  no_such_page: "The file ends before the pages that you chose. Choose others under Pages.",
  password_required: "The PDF is locked. Enter its password.",
  wrong_password: "That password is wrong. Enter it again.",
  too_many_pages: "The file has too many pages to read at once. Choose some under Pages, such as 1-2000.",
};

const BY_STATUS = {
  413: TOO_LARGE,
  429: "The server is busy. Try again in a moment.",
};

export function sentence(text) {
  const ending = /[.?!]$/.test(text) ? "" : ".";
  return text.charAt(0).toUpperCase() + text.slice(1) + ending;
}

/** Says why a request about a file failed, and what to do. */
export function describeFault(error) {
  return BY_CODE[error.code] ?? BY_STATUS[error.status] ?? sentence(error.message);
}

export const isAboutPassword = (error) =>
  error.code === "password_required" || error.code === "wrong_password";

/** The keys are the values of a page's `read_by`. */
export const READERS = {
  pdf: "taken from the PDF's own text",
  "pdf+model": "taken from the PDF's own text, with parts read by the model",
  model: "read by the model",
  none: "blank",
};

const COMPARE = "Compare the text with the picture.";

/** The keys are the values in a page's `problem_causes`. */
const CAUSES = {
  source:
    "The file could not be shown in full, so text may be missing. Compare with the file in its own program.",
  "cut off": "The model ran out of room, so the end of a part may be missing. Look for it in the picture.",
  runaway: "The model began to repeat itself and was stopped, so text may be missing or doubled there.",
  malformed: `A part of the model's reply could not be used, so text or boxes may be missing. ${COMPARE}`,
  element:
    "Nothing confirmed the parts that are marked in amber. They may be right; compare them with the picture.",
  unread: "Some print on the page is in none of the boxes, so it is missing from the text.",
  words: `The text and the words stored in the PDF do not agree. ${COMPARE}`,
  interrupted: `A second look at a doubtful part failed, so the first reading stands. ${COMPARE}`,
};

export const explainCause = (cause) => CAUSES[cause] ?? COMPARE;

/** The keys are the values in a field's `evidence`. */
const EVIDENCE = {
  label: "its label",
  column: "its column's label",
  sum: "the sums",
  "check digit": "its check digits",
  "only candidate": "being the only one in the document",
  sender: "being the sender's name",
};

export function describeEvidence({ evidence, label }) {
  const reasons = evidence.map((kind) =>
    kind === "label" && label ? `the label “${label}”` : (EVIDENCE[kind] ?? kind),
  );
  return reasons.length ? `confirmed by ${new Intl.ListFormat("en").format(reasons)}` : "";
}
