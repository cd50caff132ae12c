// Text that is coloured token by token.

import { element } from "./dom.js";
import { attach } from "./tooltip.js";

export const NUM_ALTERNATIVES = 5;
const LEVELS = [0.8, 0.4, 0.1, 0.01, 0];

/**
 * Shows exactly the text that the server sent. Tokens only say where the colours go, since they
 * can run ahead of it: a stop string is held back, a special token is hidden, a character is split.
 */
export class TokenWriter {
  text = "";
  #box;
  #unshown = "";
  #waiting = [];

  constructor(box) {
    this.#box = box;
  }

  add({ text, tokens }) {
    this.text += text;
    this.#unshown += text;
    this.#waiting.push(...tokens);
    for (;;) {
      const count = this.#waiting.findIndex((token) => token.text) + 1;
      if (!count) return this.finish();
      const wanted = this.#waiting[count - 1].text;
      const isHere = this.#unshown.startsWith(wanted);
      if (!isHere && wanted.startsWith(this.#unshown)) return;
      const group = this.#waiting.splice(0, count);
      if (isHere) this.#show(wanted, group);
    }
  }

  finish() {
    if (this.#unshown) this.#show(this.#unshown, this.#waiting.splice(0, 1));
  }

  #show(text, tokens) {
    this.#unshown = this.#unshown.slice(text.length);
    const scored = tokens.filter((token) => token.logprob !== null);
    if (!scored.length) return this.#box.append(text);
    const probability = Math.exp(scored.reduce((sum, token) => sum + token.logprob, 0));
    const level = LEVELS.findIndex((least) => probability >= least);
    const span = element("span", { className: `token level-${level}` }, text);
    span.classList.toggle("break", text.startsWith("\n"));
    attach(span, scored);
    this.#box.append(span);
  }
}
