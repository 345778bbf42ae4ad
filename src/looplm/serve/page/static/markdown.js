// Shows a growing text as Markdown. The server renders it now and then, and what has come since is added plain.

import { renderMarkdown } from "./api.js";
import { copy, fromTemplate, setChildren, setText, span } from "./dom.js";

// Rendering takes time from the engine, so the pause after it grows with what it cost.
const LEAST_PAUSE_MS = 200;
const MOST_PAUSE_MS = 3000;
const PAUSE_PER_COST = 10;
const RETRY_MS = 2000;
const HOLDS_TEXT = "p, ul, ol, li, blockquote, figure, pre, pre > code, h1, h2, h3, h4, h5, h6";

function frameCode(pre) {
  const figure = fromTemplate("code");
  const code = pre.firstElementChild;
  const button = figure.querySelector("button");
  figure.querySelector("span").textContent = code.className.replace("language-", "");
  if (code.lastChild) dropLastNewline(code.lastChild);
  button.onclick = () => copy(code.textContent, button);
  pre.replaceWith(figure);
  figure.append(pre);
}

/** Pasted into a shell, that newline would run the command. */
function dropLastNewline(node) {
  node.textContent = node.textContent.replace(/\n$/, "");
}

/** The only place where the page reads HTML. The server has escaped all that the model wrote. */
function parseBlocks(html) {
  const holder = document.createElement("div");
  holder.innerHTML = html;
  holder.querySelectorAll("pre").forEach(frameCode);
  return [...holder.children];
}

function endOf(element) {
  const last = element.lastElementChild;
  return last?.matches(HOLDS_TEXT) ? endOf(last) : element;
}

export class MarkdownView {
  #element;
  #wanted = "";
  #rendered = ""; // the beginning of #wanted that #blocks show
  #blocks = [];
  #rest = span("unrendered", "");
  #isRendering = false;
  #isFinal = false;
  #isAskedAgain = false;
  #endPause = null;

  constructor(element) {
    this.#element = element;
    element.replaceChildren();
  }

  /** `text` begins with the one that was given before. */
  show(text, isFinal) {
    this.#wanted = text.trimEnd();
    if (isFinal && !this.#isFinal) this.#endPause?.();
    this.#isFinal = isFinal;
    this.#isAskedAgain = true;
    this.#showRest();
    if (!this.#isRendering) this.#catchUp();
  }

  /** Gives the element up. */
  close() {
    this.#element = document.createElement("div");
    this.#wanted = this.#rendered;
  }

  #showRest() {
    setText(this.#rest, this.#wanted.slice(this.#rendered.length));
    if (this.#rest.textContent && !this.#rest.parentNode) endOf(this.#element).append(this.#rest);
  }

  async #catchUp() {
    this.#isRendering = true;
    while (this.#rendered.length < this.#wanted.length) {
      const text = this.#wanted;
      const began = performance.now();
      const html = await renderMarkdown(text).catch(() => null);
      if (html === null) {
        this.#isAskedAgain = false;
        await this.#pause(RETRY_MS);
        if (this.#isAskedAgain) continue;
        break; // the text stays plain until the page is next drawn
      }
      this.#replace(text, html);
      const pause = Math.max(LEAST_PAUSE_MS, PAUSE_PER_COST * (performance.now() - began));
      if (!this.#isFinal) await this.#pause(Math.min(pause, MOST_PAUSE_MS));
    }
    this.#isRendering = false;
  }

  #pause(milliseconds) {
    return new Promise((resolve) => {
      this.#endPause = resolve;
      setTimeout(resolve, milliseconds);
    });
  }

  /** Blocks that have not changed stay, and with them the reader's selection. */
  #replace(text, html) {
    this.#rest.remove();
    this.#rendered = text;
    this.#blocks = parseBlocks(html).map((block, index) => {
      return block.isEqualNode(this.#blocks[index] ?? null) ? this.#blocks[index] : block;
    });
    setChildren(this.#element, this.#blocks);
    this.#showRest();
  }
}
