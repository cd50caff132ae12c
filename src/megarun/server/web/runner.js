// One generation at a time in a view: its buttons, its errors and its speed.

import { newAnswer } from "./answers.js";
import { generate } from "./api.js";
import { following } from "./dom.js";
import { describeModel, refreshModel } from "./served.js";
import { inPageWords, readOptions } from "./settings.js";
import { save, state } from "./state.js";
import { SpanCutter } from "./tokens.js";

const SILENT_SECONDS = 5;

export class Runner {
  #controller = null;
  #view;
  #error;

  constructor(view, useExample) {
    this.#view = view;
    this.#error = view.querySelector(".error");
    // Start and Stop take each other's place, so the second half of a double click hits the other.
    view.querySelector(".start").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
    view.querySelector(".stop").addEventListener("click", ({ detail }) => detail > 1 || this.#controller?.abort());
    document.addEventListener("keydown", ({ key }) => key === "Escape" && !view.hidden && this.#controller?.abort());
    for (const example of view.querySelectorAll(".examples button")) {
      example.addEventListener("click", () => useExample(example.textContent));
    }
  }

  get isBusy() {
    return this.#controller !== null;
  }

  clearError() {
    this.#error.textContent = "";
  }

  /**
   * `prepare(options, signal)` gives `{request, ...the answer's own fields}`. Nothing changes until
   * the server accepts: then `accept(answer)` stores the answer and gives its view, within
   * `scroller`. Gives that answer, or null.
   */
  async run({ prepare, accept, scroller }) {
    let answer = null;
    this.clearError();
    this.#setBusy(new AbortController());
    const { signal } = this.#controller;
    try {
      const options = readOptions();
      await refreshModel(signal);
      const { request, ...own } = await prepare(options, signal);
      const clock = new Clock();
      const pieces = await generate({ ...request, clamp_max_tokens: true }, signal);
      answer = newAnswer(own);
      await this.#stream(pieces, answer, accept(answer), { clock, scroller, limit: request.max_tokens });
    } catch (error) {
      if (!signal.aborted) this.#error.textContent = explain(error);
    }
    this.#setBusy(null);
    return answer;
  }

  async #stream(pieces, answer, view, { clock, scroller, limit }) {
    const cutter = new SpanCutter((span) => {
      answer.spans.push(span);
      view.add(span);
    });
    view.update(true);
    const watch = setInterval(() => {
      answer.speed = clock.describeSilence() ?? answer.speed;
      view.update(true);
    }, 1000);
    try {
      for await (const piece of pieces) {
        clock.tick(piece.numNew);
        answer.text += piece.newText;
        answer.speed = clock.describe();
        answer.model = describeModel(piece.version);
        if (piece.finishReason) answer.ending = describeEnding(piece.finishReason, clock.numTokens < limit);
        following(scroller, () => {
          cutter.add(piece);
          view.update(true);
        });
      }
    } finally {
      clearInterval(watch);
      answer.speed = clock.hasTicked ? clock.describe() : "";
      if (answer.ending === "finished" && !answer.text.trim()) answer.ending = "finished without an answer";
      if (this.#controller.signal.aborted) answer.ending = "stopped";
      cutter.finish();
      view.update(false);
      save();
    }
  }

  #setBusy(controller) {
    const buttons = [".start", ".stop"].map((selector) => this.#view.querySelector(selector));
    const [leaving, coming] = controller ? buttons : buttons.reverse();
    const hadFocus = document.activeElement === leaving;
    this.#controller = controller;
    this.#view.classList.toggle("busy", this.isBusy);
    leaving.hidden = true;
    coming.hidden = false;
    if (hadFocus) coming.focus();
  }
}

function describeEnding(reason, isShort) {
  if (reason !== "length") return "finished";
  return isShort ? "reached the end of the context" : "reached the token limit";
}

function explain(error) {
  if (error.code !== "context_length_exceeded") return error.status ? inPageWords(error.message) : error.message;
  const size = state.info.max_length.toLocaleString("en");
  return `This leaves too little room for an answer in the model's context of ${size} tokens. Shorten the text.`;
}

class Clock {
  numTokens = 0;
  #began = performance.now();
  #first;
  #last;

  tick(numNew) {
    this.#last = performance.now();
    this.#first ??= this.#last;
    this.numTokens += numNew;
  }

  get hasTicked() {
    return this.#last !== undefined;
  }

  describeSilence() {
    const seconds = Math.floor((performance.now() - (this.#last ?? this.#began)) / 1000);
    return seconds < SILENT_SECONDS ? null : `nothing from the server for ${seconds} s`;
  }

  describe() {
    const seconds = (this.#last - this.#first) / 1000;
    const wait = this.#first - this.#began;
    return [
      `${this.numTokens} ${this.numTokens === 1 ? "token" : "tokens"}`,
      ...(seconds > 0 ? [`${((this.numTokens - 1) / seconds).toFixed(1)} tokens/s`] : []),
      `first in ${wait < 1000 ? `${Math.round(wait)} ms` : `${(wait / 1000).toFixed(1)} s`}`,
    ].join(" · ");
  }
}
