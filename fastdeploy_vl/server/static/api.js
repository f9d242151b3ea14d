// The server's routes. Paths are relative, so the page also works under a proxy's prefix.

import { MAX_BODY_BYTES } from "./limits.js"; // The server writes that file.

export const UNREACHABLE = "The server cannot be reached. Check that it runs, and try again.";

/** An error of the server's, with the members of OpenAI's error shape. */
export class Refusal extends Error {
  constructor(status, { message, code, param }) {
    super(message);
    this.status = status;
    this.code = code;
    this.param = param;
  }
}

/** The key lasts as long as the tab. */
export const apiKey = {
  get: () => sessionStorage.getItem("key") ?? "",
  set: (key) => sessionStorage.setItem("key", key),
};

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  const key = apiKey.get();
  // A header holds bytes, and the server compares the key's UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  document.dispatchEvent(new Event("server-reached"));
  if (response.ok) return response;

  const body = await response.json().catch(() => null);
  const error = body?.error?.message ? body.error : { message: `The server answered ${response.status}.` };
  throw new Refusal(response.status, error);
}

export async function modelName() {
  const response = await call("v1/models");
  const { data } = await response.json();
  return data[0].id;
}

/** Yields each event of a reply. The request names no model, so the server uses its own. */
export async function* stream(path, fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true });
  // A server that refuses a body may close the connection before the browser has read why.
  if (body.length > MAX_BODY_BYTES) throw new Refusal(413, { message: "The request is too large." });
  const response = await call(path, { method: "POST", body, signal });

  for await (const line of linesOf(response)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const event = JSON.parse(data);
    // A page that failed has an `error` too, but that is a string.
    if (event.error?.message) throw new Refusal(null, event.error);
    yield event;
  }
  throw new Error("The connection was lost before the end.");
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    yield* lines;
  }
}
