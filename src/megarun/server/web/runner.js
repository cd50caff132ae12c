// One generation at a time in a view: its buttons, its errors and its speed.

import { generate } from "./api.js";
import { following } from "./dom.js";
import { TokenWriter } from "./tokens.js";

const ENDINGS = { stop: "finished", length: "reached the token limit" };

export class Runner {
  #controller = null;
  #start;
  #stop;
  #error;

  constructor(view) {
    this.#start = view.querySelector(".start");
    this.#stop = view.querySelector(".stop");
    this.#error = view.querySelector(".error");
    this.#stop.addEventListener("click", () => this.stop());
    for (const example of view.querySelectorAll(".examples button")) {
      example.addEventListener("click", () => {
        const input = Object.assign(view.querySelector("textarea"), { value: example.textContent });
        input.focus();
        input.form.requestSubmit();
      });
    }
    document.addEventListener("keydown", ({ key }) => key === "Escape" && !view.hidden && this.stop());
  }

  get isBusy() {
    return this.#controller !== null;
  }

  stop() {
    this.#controller?.abort();
  }

  reset() {
    this.stop();
    this.#error.textContent = "";
  }

  /** Streams into `box`, within `scroller`. Gives the text that came, also if it ended early. */
  async run(path, fields, { box, scroller, speed }) {
    const writer = new TokenWriter(box);
    const clock = new Clock();
    let ending = "stopped";
    this.reset();
    this.#setBusy(box, speed, new AbortController());
    try {
      for await (const piece of generate(path, fields, this.#controller.signal)) {
        clock.tick(piece.numNew);
        following(scroller, () => writer.add(piece));
        speed.textContent = clock.describe();
        ending = ENDINGS[piece.finishReason] ?? ending;
      }
    } catch (error) {
      if (!this.#controller.signal.aborted) this.#error.textContent = error.message;
    }
    writer.finish();
    speed.textContent = clock.numTokens ? `${clock.describe()} · ${ending}` : "";
    this.#setBusy(box, speed, null);
    return writer.text;
  }

  #setBusy(box, speed, controller) {
    const [leaving, coming] = controller ? [this.#start, this.#stop] : [this.#stop, this.#start];
    const hadFocus = document.activeElement === leaving;
    this.#controller = controller;
    // Screen readers wait until the text is whole.
    box.ariaBusy = speed.ariaBusy = String(this.isBusy);
    leaving.hidden = true;
    coming.hidden = false;
    if (hadFocus) coming.focus();
  }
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
