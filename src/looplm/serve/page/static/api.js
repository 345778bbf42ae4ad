// Requests to the server. Each failure is a `Failure`, whose message is meant for the user.

const KEY_ITEM = "looplm.key";
const POSSIBLE_KEY = /^[!-~]*$/; // the server takes no other, and fetch refuses some

export class Failure extends Error {
  /** `kind` is "network", "key", "context" or "other". */
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

/** The key is kept until the tab closes. */
export function setKey(key) {
  sessionStorage.setItem(KEY_ITEM, key.trim());
}

const storedKey = () => sessionStorage.getItem(KEY_ITEM) ?? "";

function explained(status, error) {
  if (status === 401) {
    const cause = storedKey() ? "The server refused that API key." : "This server needs an API key.";
    return new Failure("key", `${cause} Enter the one that it was started with, in --api-key or LOOPLM_API_KEY.`);
  }
  if (error?.code === "context_length_exceeded") return new Failure("context", "This is more than the model can hold.");
  if (status === 429) return new Failure("other", "The server is busy with other requests. Try again in a moment.");
  if (!error?.message) return new Failure("network", `The server did not answer properly (HTTP ${status}).`);
  return new Failure("other", `The server could not answer: ${error.message}`);
}

async function call(path, body, signal) {
  if (!POSSIBLE_KEY.test(storedKey())) throw explained(401);
  const headers = { "Content-Type": "application/json" };
  if (storedKey()) headers.Authorization = `Bearer ${storedKey()}`;
  let response;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  } catch {
    throw new Failure("network", "The server cannot be reached. Check that looplm serve is running.");
  }
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null); // a proxy's error is not JSON
  throw explained(response.status, refusal?.error);
}

export async function fetchModel() {
  const response = await call("v1/models");
  return (await response.json()).data[0];
}

export async function renderMarkdown(text) {
  const response = await call("page/markdown", { text });
  return (await response.json()).html;
}

/** Yields the events of an answer, in lists of those that arrived together. */
export async function* streamChat(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", streamed, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Failure("network", "The connection to the server broke before the answer ended.");
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    const events = lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
    yield events.filter((event) => !event.error);
    const failed = events.find((event) => event.error);
    if (failed) throw explained(response.status, failed.error);
    if (lines.includes("data: [DONE]")) return;
  }
}
