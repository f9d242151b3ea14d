// Keeps values across reloads, for as long as the tab is open.
//
// sessionStorage holds only a few megabytes, and IndexedDB outlives the tab. So values go there encrypted,
// with a key that is in sessionStorage. Over plain HTTP to another host, browsers have no encryption.

const PREFIX = "fastdeploy-vl-";
const STALE_MS = 7 * 24 * 3600 * 1000;

function settled(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });
}

async function encrypted() {
  const fresh = { name: `${PREFIX}${Date.now()}-${crypto.randomUUID()}`, bytes: [...crypto.getRandomValues(new Uint8Array(32))] };
  const { name, bytes } = JSON.parse(sessionStorage.getItem("vault")) ?? fresh;
  sessionStorage.setItem("vault", JSON.stringify({ name, bytes }));
  const key = await crypto.subtle.importKey("raw", new Uint8Array(bytes), "AES-GCM", false, ["encrypt", "decrypt"]);
  const opening = indexedDB.open(name);
  opening.onupgradeneeded = () => opening.result.createObjectStore("values");
  const database = await settled(opening);
  // What closed tabs have left can no longer be read, and only takes room. An open tab holds its lock.
  for (const other of await indexedDB.databases()) {
    const age = Date.now() - parseInt(other.name.slice(PREFIX.length));
    if (other.name.startsWith(PREFIX) && other.name !== name && age > STALE_MS) {
      const { held } = await navigator.locks.query();
      if (!held.some((lock) => lock.name === other.name)) indexedDB.deleteDatabase(other.name);
    }
  }
  navigator.locks.request(name, { mode: "shared" }, () => new Promise(() => {}));
  const values = (mode) => database.transaction("values", mode).objectStore("values");
  return {
    async getItem(item) {
      const kept = await settled(values("readonly").get(item));
      return kept && new TextDecoder().decode(await crypto.subtle.decrypt({ name: "AES-GCM", iv: kept.iv }, key, kept.data));
    },
    async setItem(item, text) {
      const iv = crypto.getRandomValues(new Uint8Array(12));
      const data = await crypto.subtle.encrypt({ name: "AES-GCM", iv }, key, new TextEncoder().encode(text));
      await settled(values("readwrite").put({ iv, data }, item).transaction);
    },
    removeItem: (item) => settled(values("readwrite").delete(item).transaction),
  };
}

let last = isSecureContext ? encrypted() : Promise.resolve(sessionStorage);
const storage = last;

/** In the order of the calls. */
function inTurn(action) {
  last = last.catch(() => {}).then(async () => action(await storage));
  return last;
}

export const keep = (name, value) => inTurn((store) => store.setItem(name, JSON.stringify(value)));
export const recall = (name) => inTurn(async (store) => JSON.parse((await store.getItem(name)) ?? "null")).catch(() => null);
export const forget = (name) => inTurn((store) => store.removeItem(name));
