// One reply: its reasoning, its answer, its figures, and why it ended if it ended early.

import { askAgain, resume, resumeWithHalfTheHistory } from "./actions.js";
import { hasText, historyOf, isPending } from "./conversation.js";
import { copy, counted, fromTemplate, setText } from "./dom.js";
import { isShaded, requestOptions } from "./settings.js";
import { showLegend } from "./shading.js";
import { changed, isAnswering, state } from "./state.js";
import { save } from "./storage.js";
import { TextView } from "./text-view.js";

const LEAST_TIMED_SECONDS = 0.02; // over less, the browser's own delays would be most of the figure

function speedOf(reply) {
  if (reply.timedSeconds < LEAST_TIMED_SECONDS) return "";
  const speed = reply.timedTokens / reply.timedSeconds;
  return `${speed.toFixed(speed < 100 ? 1 : 0)} tokens/s`;
}

function figuresOf(reply, isCompared) {
  if (reply.status === "waiting") return "Waits for the other depth, so that each speed is its own";
  if (!reply.tokenCount) return reply.status === "running" ? "Reading the conversation" : "";
  const meanDepth = Number((reply.loopCount / reply.tokenCount).toFixed(2));
  const figures = [counted(reply.tokenCount, "token")];
  if (meanDepth !== reply.loops) figures.push(`mean depth ${meanDepth}`);
  else if (!isCompared) figures.push(counted(reply.loops, "loop"));
  if (!isCompared) figures.push(speedOf(reply));
  figures.push(`first in ${reply.firstTokenSeconds.toFixed(2)} s`);
  if (reply.contextTokens && state.model && !isCompared) {
    figures.push(`${Math.ceil((100 * reply.contextTokens) / state.model.max_model_len)}% of the context`);
  }
  const unbroken = figures.filter(Boolean).map((figure) => figure.replaceAll(" ", "\u00a0"));
  return unbroken.join(" · ");
}

function noticeOf(reply) {
  if (reply.status === "stopped") return "Stopped.";
  if (reply.status === "limit") return "Cut off at the token limit.";
  if (reply.status !== "failed") return "";
  const { kind, message } = reply.failure;
  if (kind !== "context") return message;
  const size = state.model ? ` Its context is ${counted(state.model.max_model_len, "token")}, the answer included.` : "";
  const advice = requestOptions().max_tokens ? "Lower Max tokens in the settings, shorten" : "Shorten";
  return `${message}${size} ${advice} the message, or start a new chat.`;
}

/** Both replies of a turn are shaded on one scale, so that they can be compared. */
function deepestOf(turn) {
  return Math.max(...turn.replies.map((reply) => reply.loops ?? state.model?.loops ?? 1));
}

export class ReplyView {
  element = fromTemplate("reply");
  #find = (selector) => this.element.querySelector(selector);
  #reasoning = new TextView(this.#find(".reasoning .text"));
  #answer = new TextView(this.#find(".answer"));
  #conversation;
  #turn;
  #reply;

  constructor(conversation, turn, reply) {
    this.#conversation = conversation;
    this.#turn = turn;
    this.#reply = reply;
    this.#find(".copy").onclick = (event) => copy(reply.answer.text, event.currentTarget);
    this.#find(".retry").onclick = () => askAgain(conversation, turn);
    this.#find(".resume").onclick = () => resume(conversation, turn, reply);
    this.#find(".shorten").onclick = () => resumeWithHalfTheHistory(conversation, turn, reply);
    this.#find(".reasoning").ontoggle = changed;
    this.#find(".choose").name = `turn-${conversation.turns.indexOf(turn)}`;
    this.#find(".choose").onchange = () => {
      turn.chosen = turn.replies.indexOf(reply);
      save(conversation);
    };
  }

  update() {
    const reply = this.#reply;
    this.element.ariaBusy = reply.status === "running";
    setText(this.#find(".depth"), reply.loops ? counted(reply.loops, "loop") : "");
    setText(this.#find(".speed"), speedOf(reply));
    setText(this.#find(".figures"), figuresOf(reply, this.#turn.replies.length > 1));
    this.#find(".choose").checked = this.#turn.replies[this.#turn.chosen] === reply;
    this.#find("footer .copy").hidden = !reply.answer.text;
    this.#find(".retry").hidden = reply.status === "failed" && !hasText(reply);
    this.#find(".retry").disabled = isAnswering();
    this.#updateTexts();
    this.#updateNotice();
  }

  #updateTexts() {
    const { reasoning, answer } = this.#reply;
    const isFinal = !isPending(this.#reply);
    const deepest = isShaded() ? deepestOf(this.#turn) : null;
    const fold = this.#find(".reasoning");
    fold.hidden = !reasoning.text.trim();
    const label = isFinal || answer.text ? "Reasoning" : "Thinking…";
    setText(this.#find("summary"), `${label} (${counted(reasoning.tokens.length, "token")})`);
    if (fold.open) this.#reasoning.show(reasoning, isFinal, deepest);
    this.#answer.show(answer, isFinal, deepest);

    const legend = this.#find(".legend");
    const shaded = deepest ? answer.tokens.concat(fold.open ? reasoning.tokens : []) : [];
    legend.hidden = !shaded.length;
    showLegend(legend, shaded, deepest);
  }

  #updateNotice() {
    const reply = this.#reply;
    const notice = this.#find(".notice");
    notice.hidden = !noticeOf(reply);
    if (notice.hidden) return;
    notice.classList.toggle("problem", reply.status === "failed");
    setText(notice.querySelector("p"), noticeOf(reply));
    setText(this.#find(".resume"), hasText(reply) ? "Continue" : "Retry");
    const canShorten = reply.failure?.kind === "context" && historyOf(this.#conversation, this.#turn).length;
    this.#find(".shorten").hidden = !canShorten;
    for (const button of notice.querySelectorAll("button")) button.disabled = isAnswering();
  }
}
