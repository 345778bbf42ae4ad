// The open conversation. It follows a growing answer, unless the reader has scrolled away from the end.

import { asMarkdown, branch } from "./conversation.js";
import { byId, setChildren } from "./dom.js";
import { onChange, openConversation } from "./state.js";
import { TurnView } from "./turn-view.js";

const NEAR_END = 40; // pixels
const scroller = byId("scroller");
const views = new WeakMap(); // by turn
let isFollowing = true;
let lastScrollTop = 0;

export function goToEnd() {
  isFollowing = true;
  scroller.scrollTop = scroller.scrollHeight;
}

/** Only a move upwards ends the following: an answer that grows also leaves the end out of sight for a moment. */
function noteScroll() {
  const distance = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  if (scroller.scrollTop < lastScrollTop && distance > 2) isFollowing = false;
  else if (distance < NEAR_END) isFollowing = true;
  lastScrollTop = scroller.scrollTop;
  byId("to-end").hidden = isFollowing;
}

function update() {
  const conversation = openConversation();
  const turns = conversation ? branch(conversation) : [];
  for (const turn of turns) {
    if (!views.has(turn)) views.set(turn, new TurnView(conversation, turn));
    views.get(turn).update();
  }
  setChildren(byId("thread"), turns.map((turn) => views.get(turn).element));
  byId("welcome").hidden = Boolean(conversation);
  byId("download").hidden = !conversation;
  document.title = conversation ? `${conversation.title} · looplm` : "looplm";
}

function download() {
  const conversation = openConversation();
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([asMarkdown(conversation)], { type: "text/markdown" }));
  link.download = `${conversation.title}.md`;
  link.click();
  URL.revokeObjectURL(link.href);
}

export function startThread() {
  onChange(update);
  scroller.onscroll = noteScroll;
  const sizes = new ResizeObserver(() => isFollowing && goToEnd());
  sizes.observe(byId("thread"));
  sizes.observe(scroller);
  addEventListener("hashchange", goToEnd);
  byId("to-end").onclick = goToEnd;
  byId("download").onclick = download;
}
