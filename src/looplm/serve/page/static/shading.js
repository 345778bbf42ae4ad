// Shows a text token by token, each shaded by the loops that it took. The legend is made of the same marks.

import { counted, span } from "./dom.js";

function mark(text, loops, deepest) {
  const token = span("token", text);
  token.style.setProperty("--share", loops / deepest);
  token.title = counted(loops, "loop");
  return token;
}

export class ShadedView {
  #element;
  #deepest;
  #shownLength = 0;

  constructor(element, deepest) {
    this.#element = element;
    this.#deepest = deepest;
    element.replaceChildren();
    element.classList.add("shaded");
  }

  show({ text, tokens }) {
    for (const [length, loops] of tokens.slice(this.#element.childElementCount)) {
      const end = this.#shownLength + length;
      this.#element.append(mark(text.slice(this.#shownLength, end), loops, this.#deepest));
      this.#shownLength = end;
    }
  }

  close() {
    this.#element.classList.remove("shaded");
  }
}

/** Lists the depths that these tokens took, and no others. */
export function showLegend(element, tokens, deepest) {
  const depths = [...new Set(tokens.map(([, loops]) => loops))].sort((a, b) => a - b);
  const contents = `${depths} of ${deepest}`;
  if (element.dataset.contents === contents) return;
  element.dataset.contents = contents;
  element.replaceChildren("Loops taken:", ...depths.map((loops) => mark(loops, loops, deepest)));
}
