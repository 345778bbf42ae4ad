// An answer or its reasoning, shown as Markdown or shaded, as the user has chosen.

import { MarkdownView } from "./markdown.js";
import { ShadedView } from "./shading.js";

export class TextView {
  #element;
  #view = null;
  #deepest;

  constructor(element) {
    this.#element = element;
  }

  /** `deepest` is the depth that gets the darkest shade, or null for Markdown. */
  show(part, isFinal, deepest) {
    if (deepest !== this.#deepest) {
      this.#deepest = deepest;
      this.#view?.close();
      this.#view = deepest ? new ShadedView(this.#element, deepest) : new MarkdownView(this.#element);
    }
    if (deepest) this.#view.show(part);
    else this.#view.show(part.text, isFinal);
  }
}
