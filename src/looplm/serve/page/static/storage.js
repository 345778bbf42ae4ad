// Keeps conversations in the browser's IndexedDB, one record each, and tells other tabs which one has changed.

import { FORMAT_VERSION, isPending, newId } from "./conversation.js";
import { byId } from "./dom.js";
import { changed, openConversation, state } from "./state.js";

const STORE = "conversations";
const otherTabs = new BroadcastChannel("looplm");

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("looplm", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE, { keyPath: "id" });
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

/** The result of the request that `use` makes. If the browser refuses, the user is told and the chat goes on. */
async function transact(mode, use) {
  try {
    const transaction = (await database).transaction(STORE, mode);
    const request = use(transaction.objectStore(STORE));
    transaction.commit();
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return request.result;
  } catch (error) {
    const advice = "Download the ones that you want to keep.";
    byId("storage-problem").textContent = `The browser could not store conversations (${error.name}). ${advice}`;
    byId("storage-problem").hidden = false;
    return undefined;
  }
}

function admit(conversation) {
  if (conversation.version > FORMAT_VERSION) return; // a later release wrote it, and it is left as it is
  for (const reply of conversation.turns.flatMap((turn) => turn.replies)) {
    if (isPending(reply)) reply.status = "stopped"; // its page was closed in the middle
  }
  state.conversations.set(conversation.id, conversation);
}

export async function loadConversations() {
  const stored = await transact("readonly", (store) => store.getAll());
  stored?.forEach(admit);
  changed();
}

export async function save(conversation) {
  changed();
  if (!state.conversations.has(conversation.id)) return; // deleted while it was being answered
  await transact("readwrite", (store) => store.put(conversation));
  otherTabs.postMessage(conversation.id);
}

function forget(id) {
  state.running.get(state.conversations.get(id))?.abort();
  state.conversations.delete(id);
  changed();
}

export async function remove(conversation) {
  forget(conversation.id);
  await transact("readwrite", (store) => store.delete(conversation.id));
  otherTabs.postMessage(conversation.id);
}

/** Two tabs are writing to one conversation. Ours goes on as a copy, so that neither overwrites the other. */
function branchOff(conversation) {
  const isOpen = conversation === openConversation();
  conversation.id = newId();
  state.conversations.set(conversation.id, conversation);
  if (isOpen) location.replace(`#${conversation.id}`);
  save(conversation);
}

otherTabs.onmessage = async ({ data: id }) => {
  const stored = await transact("readonly", (store) => store.get(id));
  if (!stored) return forget(id);
  const ours = state.conversations.get(id);
  if (state.running.has(ours)) branchOff(ours);
  admit(stored);
  changed();
};
