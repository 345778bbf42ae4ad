// The list of conversations, newest first. On a narrow screen it is a popover.

import { byId, focusMessageBox, fromTemplate, setChildren, setText } from "./dom.js";
import { changed, onChange, openConversation, state } from "./state.js";
import { remove, save } from "./storage.js";

const items = new WeakMap(); // by conversation

function closeSidebar() {
  byId("sidebar").togglePopover(false);
  focusMessageBox();
}

function newItem(conversation) {
  const item = fromTemplate("conversation");
  item.querySelector("a").href = `#${conversation.id}`;
  item.querySelector("a").onclick = () => setTimeout(closeSidebar); // following the link moves the focus
  item.querySelector(".rename").onclick = () => {
    conversation.title = prompt("Name of the conversation", conversation.title)?.trim() || conversation.title;
    save(conversation);
  };
  item.querySelector(".delete").onclick = () => {
    if (!confirm(`Delete “${conversation.title}”? This cannot be undone.`)) return;
    remove(conversation);
    byId("new-chat").focus();
  };
  return item;
}

function mentions(conversation, words) {
  const textsOf = (turn) => [turn.question, ...turn.replies.map((reply) => reply.answer.text)];
  return [conversation.title, ...conversation.turns.flatMap(textsOf)].some((text) => text.toLowerCase().includes(words));
}

function update() {
  const words = byId("search").value.trim().toLowerCase();
  const listed = [...state.conversations.values()].filter((each) => !words || mentions(each, words));
  listed.sort((a, b) => b.updated - a.updated);
  for (const conversation of listed) {
    if (!items.has(conversation)) items.set(conversation, newItem(conversation));
    const link = items.get(conversation).querySelector("a");
    setText(link, conversation.title);
    link.ariaCurrent = conversation === openConversation();
  }
  setChildren(byId("conversations"), listed.map((conversation) => items.get(conversation)));
}

export function startSidebar() {
  onChange(update);
  byId("search").oninput = changed;
  byId("new-chat").onclick = () => {
    location.hash = "";
    closeSidebar();
  };
}
