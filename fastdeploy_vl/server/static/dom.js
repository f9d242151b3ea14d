// The page's named nodes, ways to make others, and the two places for messages.

const NOTICE_MS = 6000;

const camelCase = (id) => id.replace(/-(\w)/g, (_, letter) => letter.toUpperCase());

/** This has each node that has an id. The one with the id `key-form` is `ui.keyForm`. */
export const ui = Object.fromEntries(
  [...document.querySelectorAll("[id]")].map((node) => [camelCase(node.id), node]),
);

export function element(tag, className, text = "", style = {}) {
  const node = document.createElement(tag);
  node.className = className;
  node.textContent = text;
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  return node;
}

export function button(text, action) {
  const node = element("button", "", text);
  node.type = "button";
  node.addEventListener("click", action);
  return node;
}

/** Leaves an unchanged text alone, so that a screen reader does not say it again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const percent = (fraction) => `${100 * fraction}%`;

/** Gives the style that puts a node over a box, which is four fractions of its picture. */
export function placed([left, top, right, bottom]) {
  return {
    left: percent(left),
    top: percent(top),
    width: percent(right - left),
    height: percent(bottom - top),
  };
}

/** Does the same for a box in a page's pixels. */
export function placedOnPage([left, top, right, bottom], { width, height }) {
  return placed([left / width, top / height, right / width, bottom / height]);
}

/** Ignores a double-click's second click, which may land on a button that has just taken another's place. */
export function onClick(node, action) {
  node.addEventListener("click", (event) => {
    if (event.detail <= 1) action();
  });
}

export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

export function counted(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

/** Shows an error until the user's next action. A refused key brings its form back instead. */
export function report(error) {
  if (error.status === 401) document.dispatchEvent(new Event("key-refused"));
  else ui.error.textContent = error.message;
}

let noticeTimer = 0;

/** Confirms an action for a few seconds, in a place of its own. */
export function notify(text) {
  ui.notice.textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => ui.notice.replaceChildren(), NOTICE_MS);
}
