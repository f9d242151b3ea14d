// The server's routes. Paths are relative, so the page also works under a proxy's prefix.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** The key lasts as long as the tab. */
export const apiKey = {
  get: () => sessionStorage.getItem("key") ?? "",
  set: (key) => sessionStorage.setItem("key", key),
};

async function call(path, options = {}) {
  const key = apiKey.get();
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

export async function modelName() {
  return (await (await call("v1/models")).json()).data[0].id;
}

/** Yields each event. Without a name, the server uses its own model. */
export async function* stream(path, fields, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify({ ...fields, stream: true }), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the end.");
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error?.message) throw new Refusal(event.error.message);
      yield event;
    }
  }
}
