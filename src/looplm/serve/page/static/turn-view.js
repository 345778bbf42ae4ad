// One turn: the question, which can be edited, the arrows between its versions, and its replies.

import { askAgain } from "./actions.js";
import { showVersion, versionsOf, wasRefused } from "./conversation.js";
import { byId, copy, counted, fromTemplate, setText, submitOnEnter } from "./dom.js";
import { ReplyView } from "./reply-view.js";
import { draw, isAnswering } from "./state.js";
import { save } from "./storage.js";

export class TurnView {
  element = fromTemplate("turn");
  #find = (selector) => this.element.querySelector(selector);
  #conversation;
  #turn;
  #replies;

  constructor(conversation, turn) {
    this.#conversation = conversation;
    this.#turn = turn;
    this.#replies = turn.replies.map((reply) => new ReplyView(conversation, turn, reply));
    this.element.classList.toggle("compared", turn.replies.length > 1);
    this.#find(".question").textContent = turn.question;
    this.#find(".replies").append(...this.#replies.map((view) => view.element));
    this.#find(".asked .copy").onclick = (event) => copy(turn.question, event.currentTarget);
    this.#find(".earlier").onclick = () => this.#step(-1);
    this.#find(".later").onclick = () => this.#step(1);
    this.#startEditor();
  }

  update() {
    const versions = versionsOf(this.#conversation, this.#turn);
    const place = versions.indexOf(this.#turn) + 1;
    this.#find(".versions").hidden = versions.length === 1;
    setText(this.#find(".version"), `${place} / ${versions.length}`);
    this.#find(".earlier").disabled = isAnswering() || place === 1;
    this.#find(".later").disabled = isAnswering() || place === versions.length;
    this.#find(".editor .primary").disabled = isAnswering();
    setText(this.#find(".left-out"), this.#omission());
    this.#find(".left-out").hidden = !this.#omission();
    for (const view of this.#replies) view.update();
  }

  #omission() {
    const { turns, last } = this.#conversation;
    const { leftOut } = this.#turn;
    if (wasRefused(this.#turn) && turns[last] !== this.#turn) return "The model has not been shown this message.";
    return leftOut ? `To fit the context, the model was not shown the oldest ${counted(leftOut, "exchange")}.` : "";
  }

  #step(direction) {
    const position = [...byId("thread").children].indexOf(this.element);
    const versions = versionsOf(this.#conversation, this.#turn);
    showVersion(this.#conversation, versions[versions.indexOf(this.#turn) + direction]);
    save(this.#conversation);
    draw();
    const arrows = [...byId("thread").children[position].querySelectorAll(".versions button:enabled")];
    arrows.at(direction < 0 ? 0 : -1).focus();
  }

  #startEditor() {
    const editor = this.#find(".editor");
    const textarea = editor.querySelector("textarea");
    const setOpen = (isOpen) => {
      editor.hidden = !isOpen;
      this.#find(".asked").hidden = isOpen;
      textarea.value = this.#turn.question;
      (isOpen ? textarea : this.#find(".edit")).focus();
    };
    submitOnEnter(textarea);
    this.#find(".edit").onclick = () => setOpen(true);
    this.#find(".cancel").onclick = () => setOpen(false);
    editor.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) setOpen(false);
    };
    editor.onsubmit = (event) => {
      event.preventDefault();
      const question = textarea.value;
      if (isAnswering() || !question.trim()) return;
      setOpen(false);
      askAgain(this.#conversation, this.#turn, question);
    };
  }
}
