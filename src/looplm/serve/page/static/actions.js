// What the user can ask for: an answer, another one, more of one, or none.

import { connect, showConnectionFailure } from "./connection.js";
import { addTurn, hasText, historyOf, newConversation } from "./conversation.js";
import { announce, byId, focusMessageBox } from "./dom.js";
import { generate } from "./generation.js";
import { chosenDepths, requestOptions } from "./settings.js";
import { changed, draw, openConversation, state } from "./state.js";
import { save } from "./storage.js";

const SAVE_EVERY_MS = 1000; // while an answer streams

async function fill(conversation, turn, reply, options, signal) {
  let savedAt = performance.now();
  const onProgress = () => {
    changed();
    if (performance.now() - savedAt < SAVE_EVERY_MS) return;
    savedAt = performance.now();
    save(conversation);
  };
  reply.status = "running";
  save(conversation);
  try {
    await generate(conversation, turn, reply, options, signal, onProgress);
    announce(reply.answer.text);
    const isOtherModel = reply.model && reply.model !== state.model?.id; // the server was restarted
    if (isOtherModel || !byId("connection").hidden) connect();
  } catch (failure) {
    reply.status = signal.aborted ? "stopped" : "failed";
    if (signal.aborted) return;
    reply.failure = { kind: failure.kind, message: failure.message };
    announce(failure.message);
    if (failure.kind === "key") showConnectionFailure(failure);
  }
}

/** Two replies run one after the other: together they would share the machine, and neither speed would be its own. */
async function answer(conversation, turn, replies) {
  const controller = new AbortController();
  const options = requestOptions();
  // With one seed for both, what differs between two replies comes from their depths.
  if (replies.length > 1) options.seed ??= crypto.getRandomValues(new Uint32Array(1))[0];
  for (const reply of replies) Object.assign(reply, { status: "waiting", failure: null });
  conversation.updated = Date.now();
  state.running.set(conversation, controller);
  draw();
  focusMessageBox(); // the button that was pressed is gone, and what is typed next belongs here
  for (const reply of replies) await fill(conversation, turn, reply, options, controller.signal);
  state.running.delete(conversation);
  save(conversation);
}

export function ask(question) {
  const conversation = openConversation() ?? newConversation(question);
  state.conversations.set(conversation.id, conversation);
  location.hash = conversation.id;
  const turn = addTurn(conversation, conversation.last, question, chosenDepths());
  answer(conversation, turn, turn.replies);
}

/** Makes a new version of the turn, with the settings as they are now. */
export function askAgain(conversation, turn, question = turn.question) {
  const version = addTurn(conversation, turn.parent, question, chosenDepths());
  version.leftOut = turn.leftOut;
  answer(conversation, version, version.replies);
}

/** Goes on from where the reply stands. A partner that failed before it began is tried again too. */
export function resume(conversation, turn, reply) {
  const isRedone = (each) => each === reply || (each.status === "failed" && !hasText(each));
  answer(conversation, turn, turn.replies.filter(isRedone));
}

export function resumeWithHalfTheHistory(conversation, turn, reply) {
  turn.leftOut += Math.ceil(historyOf(conversation, turn).length / 2);
  resume(conversation, turn, reply);
}

/** On leaving the page, which would otherwise look like a broken connection. */
export function stopAll() {
  for (const controller of state.running.values()) controller.abort();
}

export function stop() {
  state.running.get(openConversation())?.abort();
}
