// Keeps values across reloads, for as long as the tab is open.
//
// sessionStorage holds only a few megabytes, and IndexedDB outlives the tab. So values go there encrypted,
// with a key that is in sessionStorage. Over plain HTTP to another host, browsers have no encryption, and
// sessionStorage is all there is.
//
// Each tab has a database of its own, and holds a lock of the same name while it is open.

const PREFIX = "fastdeploy-vl-";
const STORE = "values";
const STALE_MS = 7 * 24 * 3600 * 1000;
const LOCK_PATIENCE_MS = 500; // After a reload, the lock may take a moment to come free.

/** Turns a request or a transaction of IndexedDB into a promise. */
function settled(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });
}

const newName = () => `${PREFIX}${Date.now()}-${crypto.randomUUID()}`;
const valuesOf = (database, mode) => database.transaction(STORE, mode).objectStore(STORE);

function openDatabase(name) {
  const request = indexedDB.open(name);
  request.onupgradeneeded = () => request.result.createObjectStore(STORE);
  return settled(request);
}

/** Takes a lock until the page closes, and tells whether it got it. */
function holdLock(name) {
  return new Promise((resolve) => {
    const hold = () => {
      resolve(true);
      return new Promise(() => {});
    };
    const options = { signal: AbortSignal.timeout(LOCK_PATIENCE_MS) };
    navigator.locks.request(name, options, hold).catch(() => resolve(false));
  });
}

async function copyDatabase(name, target) {
  const source = await openDatabase(name);
  for (const key of await settled(valuesOf(source, "readonly").getAllKeys())) {
    const value = await settled(valuesOf(source, "readonly").get(key));
    await settled(valuesOf(target, "readwrite").put(value, key).transaction);
  }
  source.close();
}

/**
 * Gives this tab's database, and the `bytes` of the AES key for its values.
 *
 * A duplicated tab starts with the original's sessionStorage, but must not share its database, so it makes a
 * copy. `isOpen` tells a duplicate from a reload: it is false only once the page that wrote it has been left.
 */
async function openOwnDatabase() {
  const inherited = JSON.parse(sessionStorage.getItem("vault"));
  const isOwn = inherited && !inherited.isOpen && (await holdLock(inherited.name));
  const name = isOwn ? inherited.name : newName();
  if (!isOwn) await holdLock(name);
  const database = await openDatabase(name);
  // If there is no room for a copy, this tab says that its files could not be kept.
  if (inherited && !isOwn) await copyDatabase(inherited.name, database).catch(() => {});

  const bytes = inherited?.bytes ?? [...crypto.getRandomValues(new Uint8Array(32))];
  const note = (isOpen) => sessionStorage.setItem("vault", JSON.stringify({ name, bytes, isOpen }));
  note(true);
  addEventListener("pageshow", () => note(true));
  addEventListener("pagehide", () => note(false));
  return { database, bytes };
}

/** Deletes the old databases of closed tabs. Their keys are gone, so they only take room. */
async function deleteStaleDatabases() {
  const { held } = await navigator.locks.query();
  for (const { name } of await indexedDB.databases()) {
    const isOld = name.startsWith(PREFIX) && Date.now() - parseInt(name.slice(PREFIX.length)) > STALE_MS;
    if (isOld && !held.some((lock) => lock.name === name)) indexedDB.deleteDatabase(name);
  }
}

/** Gives an object with the methods of sessionStorage. */
async function openEncryptedStorage() {
  const { database, bytes } = await openOwnDatabase();
  const key = await crypto.subtle.importKey("raw", new Uint8Array(bytes), "AES-GCM", false, [
    "encrypt",
    "decrypt",
  ]);
  await deleteStaleDatabases();
  return {
    async getItem(name) {
      const kept = await settled(valuesOf(database, "readonly").get(name));
      if (!kept) return null;
      const plain = await crypto.subtle.decrypt({ name: "AES-GCM", iv: kept.iv }, key, kept.data);
      return new TextDecoder().decode(plain);
    },
    async setItem(name, text) {
      const iv = crypto.getRandomValues(new Uint8Array(12));
      const data = await crypto.subtle.encrypt({ name: "AES-GCM", iv }, key, new TextEncoder().encode(text));
      await settled(valuesOf(database, "readwrite").put({ iv, data }, name).transaction);
    },
    removeItem: (name) => settled(valuesOf(database, "readwrite").delete(name).transaction),
  };
}

const storage = isSecureContext ? openEncryptedStorage() : Promise.resolve(sessionStorage);
let lastAction = storage;

/** Runs the actions in the order of the calls. */
function inTurn(action) {
  lastAction = lastAction.catch(() => {}).then(async () => action(await storage));
  return lastAction;
}

export function keep(name, value) {
  return inTurn((store) => store.setItem(name, JSON.stringify(value)));
}

/** Gives null for a value that is not there, or cannot be read. */
export function recall(name) {
  return inTurn(async (store) => JSON.parse(await store.getItem(name))).catch(() => null);
}

export function forget(name) {
  return inTurn((store) => store.removeItem(name)).catch(() => {});
}
