// What the page knows. Whoever changes it calls `changed`, and each view then brings itself up to date.

export const state = {
  model: null, // its card from /v1/models
  conversations: new Map(), // by id
  running: new Map(), // a conversation that is being answered -> its AbortController
};

const views = [];
let isDue = false;

export function onChange(view) {
  views.push(view);
}

/** Many tokens may arrive between two frames, and are drawn at once. */
export function changed() {
  if (isDue) return;
  isDue = true;
  requestAnimationFrame(draw);
}

export function draw() {
  isDue = false;
  for (const view of views) view();
}

/** The address names it, so a reload and the Back button work. Undefined in a new chat. */
export const openConversation = () => state.conversations.get(location.hash.slice(1));

export const isAnswering = () => state.running.has(openConversation());
