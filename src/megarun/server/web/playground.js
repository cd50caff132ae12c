// Continuing a text.

import { element } from "./dom.js";
import { Runner } from "./runner.js";
import { fields, readOptions } from "./settings.js";
import { NUM_ALTERNATIVES } from "./tokens.js";

export function setUpPlayground(view) {
  const [form, input, box, speed, goOn, clear] = [
    "form", "textarea", ".output", ".speed", ".continue", ".clear",
  ].map((selector) => view.querySelector(selector));
  const runner = new Runner(view);
  let wholeText = "";

  async function start() {
    if (runner.isBusy) return;
    const prompt = input.value;
    const echo = fields.echo.checked;
    const given = echo ? "" : prompt;
    box.replaceChildren(element("span", { className: "given" }, given));
    box.scrollTop = box.scrollHeight;
    goOn.disabled = clear.disabled = true;
    const request = { ...readOptions(), prompt, echo, logprobs: NUM_ALTERNATIVES };
    const text = await runner.run("v1/completions", request, { box, scroller: box, speed });
    wholeText = given + text;
    goOn.disabled = !text;
    clear.disabled = false;
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    start();
  });
  input.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) start();
  });
  goOn.addEventListener("click", () => {
    input.value = wholeText;
    input.scrollTop = input.scrollHeight;
    box.focus();
    start();
  });
  clear.addEventListener("click", () => {
    runner.reset();
    input.value = box.textContent = speed.textContent = "";
    goOn.disabled = true;
    input.focus();
  });
}
