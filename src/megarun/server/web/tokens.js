// Text that is coloured token by token.

import { element } from "./dom.js";
import { attach } from "./tooltip.js";

export const NUM_ALTERNATIVES = 5;
const LEVELS = [0.8, 0.4, 0.1, 0.01, 0];

/**
 * Cuts exactly the text that the server sent into spans, `{text, tokens, isReasoning}`. Tokens only
 * say where the colours go, since they can run ahead of it: a stop string is held back, a special
 * token or the markup of reasoning is hidden, a character is split.
 */
export class SpanCutter {
  #emit;
  #unshown = "";
  #isReasoning = false;
  #waiting = [];

  constructor(emit) {
    this.#emit = emit;
  }

  add({ text, reasoning, tokens }) {
    for (const token of tokens) this.#waiting.push(token);
    if (reasoning) this.#addText(reasoning, true);
    if (text) this.#addText(text, false);
  }

  finish() {
    if (this.#unshown) this.#cut(this.#unshown, this.#waiting.splice(0, 1));
  }

  #addText(text, isReasoning) {
    if (isReasoning !== this.#isReasoning) this.finish();
    this.#isReasoning = isReasoning;
    this.#unshown += text;
    while (this.#unshown) {
      const count = this.#waiting.findIndex((token) => token.text) + 1;
      if (!count) return this.finish();
      const wanted = this.#waiting[count - 1].text;
      if (wanted !== this.#unshown && wanted.startsWith(this.#unshown)) return;
      // The spaces around reasoning are dropped with its markup.
      const found = [wanted, wanted.trim()].find((each) => each && this.#unshown.startsWith(each));
      const group = this.#waiting.splice(0, count);
      if (found) this.#cut(found, group);
    }
  }

  #cut(text, tokens) {
    this.#unshown = this.#unshown.slice(text.length);
    const scored = tokens.filter((token) => token.logprob !== null);
    this.#emit({ text, tokens: scored, isReasoning: this.#isReasoning });
  }
}

export function spanNode({ text, tokens }) {
  if (!tokens.length) return text;
  const logprob = tokens.reduce((sum, token) => sum + token.logprob, 0);
  const level = LEVELS.findIndex((least) => Math.exp(logprob) >= least);
  const node = element("span", { className: `token level-${level}` }, text);
  node.classList.toggle("break", text.startsWith("\n"));
  attach(node, { text, tokens, logprob });
  return node;
}
