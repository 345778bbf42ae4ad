// A conversation, as plain data that can be stored.
//
// Its turns form a tree, so that editing a question or answering it again loses nothing: the new turn is a sibling of
// the old one. `parent` and `last` are indices into `turns`. A turn has one reply, or two when depths are compared.

export const FORMAT_VERSION = 1;
const TITLE_LENGTH = 80;

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function newConversation(question) {
  return {
    version: FORMAT_VERSION,
    id: newId(),
    title: question.trim().slice(0, TITLE_LENGTH).replace(/\s+/g, " ").toWellFormed(),
    updated: Date.now(),
    turns: [],
    last: null, // of the branch that is shown
  };
}

function newReply(loops) {
  return {
    loops, // null for the server's default
    status: "waiting", // then "running", and at last "done", "limit", "stopped" or "failed"
    failure: null,
    model: null,
    reasoning: { text: "", tokens: [] }, // a token is [its length in the text, the loops that it took]
    answer: { text: "", tokens: [] },
    tokenCount: 0,
    loopCount: 0,
    timedTokens: 0,
    timedSeconds: 0,
    firstTokenSeconds: null,
    contextTokens: null,
  };
}

export function addTurn(conversation, parent, question, depths) {
  const turn = {
    parent,
    question,
    replies: depths.map(newReply),
    chosen: 0, // the reply that later turns follow
    leftOut: conversation.turns[parent]?.leftOut ?? 0, // how many of the oldest turns the model is not shown
  };
  conversation.last = conversation.turns.push(turn) - 1;
  return turn;
}

/** From the first turn to the one at `index`. */
export function branch(conversation, index = conversation.last) {
  const turns = [];
  for (let turn = conversation.turns[index]; turn; turn = conversation.turns[turn.parent]) turns.push(turn);
  return turns.reverse();
}

export const versionsOf = (conversation, turn) => conversation.turns.filter((each) => each.parent === turn.parent);

/** Shows this turn, and the newest ones that follow from it. */
export function showVersion(conversation, turn) {
  let index = conversation.turns.indexOf(turn);
  while (index >= 0) {
    conversation.last = index;
    index = conversation.turns.findLastIndex((each) => each.parent === conversation.last);
  }
}

export const hasText = (reply) => Boolean(reply.answer.text || reply.reasoning.text);

export const isPending = (reply) => reply.status === "waiting" || reply.status === "running";

/** A question that was refused is not sent with later ones, or one that is too long would block them all. */
export function wasRefused(turn) {
  const reply = turn.replies[turn.chosen];
  return reply.status === "failed" && !hasText(reply);
}

/** The earlier turns that the model is shown with this one. */
export function historyOf(conversation, turn) {
  const earlier = branch(conversation, turn.parent).filter((each) => !wasRefused(each));
  return earlier.slice(turn.leftOut);
}

export function asMarkdown(conversation) {
  const sections = branch(conversation).flatMap((turn) => [
    `## You\n\n${turn.question}`,
    ...turn.replies.map((reply) => `## Model, at depth ${reply.loops ?? "default"}\n\n${reply.answer.text}`),
  ]);
  return `# ${conversation.title}\n\n${sections.join("\n\n")}\n`;
}
