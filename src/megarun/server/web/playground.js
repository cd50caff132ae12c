// Continuing a text.

import { addAnswer, AnswerView, pager } from "./answers.js";
import { countTokens } from "./api.js";
import { element } from "./dom.js";
import { Runner } from "./runner.js";
import { watchModel } from "./served.js";
import { fields, roomForAnswer, USUAL_LENGTH } from "./settings.js";
import { bindDraft, state } from "./state.js";
import { NUM_ALTERNATIVES } from "./tokens.js";
import { show } from "./tooltip.js";

export function setUpPlayground(view) {
  const [form, input, box, speed, note, goOn, clear, undo] = [
    "form", "textarea", ".output", ".speed", ".note", ".continue", ".clear", ".undo",
  ].map((selector) => view.querySelector(selector));
  const part = state.playground;
  const setDraft = bindDraft(input, part);
  const runner = new Runner(view, (example) => {
    setDraft(example);
    input.focus();
    start();
  });

  function renderButtons() {
    goOn.disabled = runner.isBusy || continued(part) === null;
    clear.disabled = runner.isBusy;
    undo.hidden = !part.cleared;
  }

  function render() {
    const answer = part.answers[part.shown];
    renderButtons();
    show(null);
    view.querySelector(".pager").replaceWith(pager(part, render));
    note.textContent = answer?.note ?? "";
    box.textContent = speed.textContent = "";
    if (!answer) return null;
    box.append(element("span", { className: "given" }, answer.given));
    return new AnswerView(answer, box, speed);
  }

  /** `prompt` takes the draft's place once the server has accepted it. */
  async function start(prompt = part.draft) {
    if (runner.isBusy) return;
    const draft = part.draft;
    const running = runner.run({
      scroller: box,
      prepare: (options, signal) => prepare(prompt, options, signal),
      accept(answer) {
        if (prompt !== draft && part.draft === draft) {
          setDraft(prompt);
          input.scrollTop = input.scrollHeight;
        }
        addAnswer(part, answer);
        part.cleared = null;
        const shown = render();
        box.scrollTop = box.scrollHeight;
        return shown;
      },
    });
    renderButtons();
    // The model may have changed even if nothing was answered.
    if (await running) renderButtons();
    else render();
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    start();
  });
  input.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) start();
  });
  input.addEventListener("input", renderButtons);
  fields.json_schema.addEventListener("input", renderButtons);
  goOn.addEventListener("click", () => {
    box.focus();
    start(continued(part));
  });
  clear.addEventListener("click", () => {
    const { draft, answers, shown } = part;
    if (draft || answers.length) Object.assign(part, { answers: [], shown: 0, cleared: { draft, answers, shown } });
    setDraft("");
    runner.clearError();
    render();
    input.focus();
  });
  undo.addEventListener("click", () => {
    const { draft, answers, shown } = part.cleared;
    Object.assign(part, { answers, shown, cleared: null });
    setDraft([draft, part.draft].filter(Boolean).join("\n"));
    render();
    input.focus();
  });
  // An answer that is coming keeps its place, and a request that is accepted draws afresh.
  watchModel(() => runner.isBusy || render());
}

/** The prompt that goes on from the answer that is shown, or null if none would. */
function continued({ draft, answers, shown }) {
  const answer = answers[shown];
  // A schema would start a second object inside the first.
  if (!answer?.text || answer.isConstrained || fields.json_schema.value.trim()) return null;
  const text = answer.text.replace(/\uFFFD+$/, ""); // half a character
  if (answers.some(({ prompt }) => prompt === draft)) return answer.prompt + text;
  return draft.endsWith(answer.prompt) ? draft + text : null;
}

async function prepare(prompt, options, signal) {
  const echo = fields.echo.checked;
  const request = { max_tokens: USUAL_LENGTH, ...options, prompt, echo, logprobs: NUM_ALTERNATIVES };
  const { max_length: context } = state.info;
  if (!prompt && options.add_bos === false) throw new Error("Write a prompt first.");
  const count = await countTokens(request, signal);
  if (!count && !options.add_bos) throw new Error("Write a prompt first.");
  const answer = { request, prompt, given: echo ? "" : prompt, isConstrained: Boolean(options.json_schema) };
  if (count + Number(options.add_bos) + options.min_tokens < context) return answer;
  request.truncate_prompt_tokens = context - roomForAnswer(options);
  return { ...answer, note: `The context is full, so the model saw only the last ${request.truncate_prompt_tokens} tokens.` };
}
