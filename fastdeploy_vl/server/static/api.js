// The server's routes. Paths are relative, so the page also works under a proxy's prefix.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server compares the key's UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export async function modelName(key) {
  return (await (await call("v1/models", key)).json()).data[0].id;
}

/** Yields each chunk's choice. Without a name, the server uses its own model. */
export async function* streamReply(messages, key, signal) {
  const body = JSON.stringify({ messages, temperature: 0, stream: true });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let complete = false;
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done && complete) return;
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") {
        complete = true;
        continue;
      }
      const event = JSON.parse(data);
      if (event.error) throw new Refusal(event.error.message);
      yield* event.choices;
    }
  }
}
