// The page's named nodes, and ways to make others.

export const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));

export function element(tag, className, text = "", style = {}) {
  const node = Object.assign(document.createElement(tag), { className, textContent: text });
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  return node;
}

export function button(text, action) {
  const node = element("button", "", text);
  node.addEventListener("click", action);
  return node;
}

export const percent = (fraction) => `${100 * fraction}%`;

/** The style that puts a node over a box, which is four fractions of its picture. */
export function placed([left, top, right, bottom]) {
  return { left: percent(left), top: percent(top), width: percent(right - left), height: percent(bottom - top) };
}

export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

/** A refused key brings its form back. */
export function report(error) {
  if (error.status === 401) document.dispatchEvent(new Event("key-refused"));
  else ui.error.textContent = error.message;
}
