// The message box. Send and Stop are two buttons, so that no key meant for the box can press Stop.

import { ask, stop } from "./actions.js";
import { byId, focusMessageBox, submitOnEnter } from "./dom.js";
import { isAnswering, onChange } from "./state.js";
import { goToEnd } from "./thread.js";

const DRAFT_ITEM = "looplm.draft";
const box = byId("prompt");

function send(event) {
  event.preventDefault();
  box.focus();
  if (isAnswering() || !box.value.trim()) return;
  ask(box.value.toWellFormed());
  box.value = "";
  goToEnd();
}

export function startComposer() {
  onChange(() => {
    byId("send").hidden = isAnswering();
    byId("stop").hidden = !isAnswering();
  });
  submitOnEnter(box);
  byId("composer").onsubmit = send;
  byId("composer").onkeydown = (event) => {
    if (event.key === "Escape" && !event.isComposing) stop();
  };
  byId("stop").onclick = (event) => {
    const isSecondClick = event.detail > 1; // of a double click on Send, whose place Stop has taken
    if (!isSecondClick) stop();
    focusMessageBox();
  };
  byId("skip").onclick = () => box.focus();
  box.value ||= sessionStorage.getItem(DRAFT_ITEM) ?? "";
  addEventListener("pagehide", () => sessionStorage.setItem(DRAFT_ITEM, box.value));
}
