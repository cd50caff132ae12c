// Showing an answer, and turning to the others that were given in its place.

import { element } from "./dom.js";
import { describeModel } from "./served.js";
import { spanNode } from "./tokens.js";

export function newAnswer(fields) {
  return { spans: [], text: "", speed: "", ending: "cut off", note: "", model: describeModel(), ...fields };
}

/** Adds `answer` to `holder`, which is `{answers, shown}`. */
export function addAnswer(holder, answer) {
  holder.shown = holder.answers.push(answer) - 1;
}

/** Fills `box` and the `speed` line. Reasoning goes in a fold above the box. */
export class AnswerView {
  #answer;
  #speed;
  #fold;

  constructor(answer, box, speed) {
    this.box = box;
    this.#answer = answer;
    this.#speed = speed;
    for (const span of answer.spans) this.add(span);
    if (this.#fold) this.#fold.open = !answer.text;
    this.update(false);
  }

  add(span) {
    if (span.isReasoning && !this.#fold) {
      const text = element("div", { className: "text", dir: "auto", tabIndex: 0 });
      this.#fold = element("details", { className: "reasoning", open: true }, element("summary", {}, "Reasoning"), text);
      this.box.before(this.#fold);
    }
    (span.isReasoning ? this.#fold.lastChild : this.box).append(spanNode(span));
  }

  update(isComing) {
    const { speed, ending, model } = this.#answer;
    const other = model === describeModel() ? "" : `from ${model}`;
    this.#speed.textContent = [speed, isComing ? "" : ending, other].filter(Boolean).join(" · ");
    // Screen readers wait until the text is whole.
    this.box.ariaBusy = this.#speed.ariaBusy = String(isComing);
  }
}

/** Buttons that turn through `holder.answers`, and then call `render`. */
export function pager(holder, render) {
  const count = holder.answers.length;
  const turn = (step, sign, ariaLabel) => {
    const button = element("button", { className: "quiet", ariaLabel, disabled: !holder.answers[holder.shown + step] }, sign);
    button.addEventListener("click", () => {
      const view = button.closest("section");
      if (view.matches(".busy")) return;
      const place = [...view.querySelectorAll(".pager")].indexOf(button.parentNode);
      holder.shown += step;
      render();
      const buttons = [...view.querySelectorAll(".pager")[place].querySelectorAll(":enabled")];
      buttons.at(step < 0 ? 0 : -1).focus();
    });
    return button;
  };
  const parts = [turn(-1, "‹", "Earlier answer"), `${holder.shown + 1} of ${count}`, turn(1, "›", "Later answer")];
  return element("span", { className: "pager", hidden: count < 2 }, ...parts);
}
