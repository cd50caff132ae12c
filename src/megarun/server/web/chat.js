// A conversation.

import { dialogueRequest, setUpDialogue } from "./dialogue.js";
import { element } from "./dom.js";
import { Runner } from "./runner.js";
import { fields, readOptions } from "./settings.js";
import { NUM_ALTERNATIVES } from "./tokens.js";

export function setUpChat(view, info) {
  const [form, input, list, retry, clear] = [
    "form", "textarea", ".messages", ".retry", ".clear",
  ].map((selector) => view.querySelector(selector));
  const runner = new Runner(view);
  const usesTemplate = info.summary.tokenizer.has_chat_template && !info.page.attributes.length;
  const turns = []; // one for each child of `list`
  fields.system.value = info.page.system;
  if (!usesTemplate) setUpDialogue(info.page);

  function addTurn(role, content) {
    const box = element("div", { className: "text", dir: "auto" }, content);
    list.append(element("article", { className: `message ${role}`, ariaLabel: role }, box));
    list.scrollTop = list.scrollHeight;
    turns.push({ role, content });
    return box;
  }

  function removeTurn() {
    list.lastChild.remove();
    return turns.pop();
  }

  async function answer() {
    const [path, request] = usesTemplate ? chatRequest(turns) : dialogueRequest(turns, info.page);
    const box = Object.assign(addTurn("assistant", ""), { tabIndex: 0 });
    const speed = element("p", { className: "speed" });
    box.after(speed);
    retry.disabled = clear.disabled = true;
    turns.at(-1).content = await runner.run(path, request, { box, scroller: list, speed });
    if (!speed.textContent) {
      // No answer began, so the message goes back to its box to be sent again.
      removeTurn();
      input.value = [removeTurn().content, input.value].filter(Boolean).join("\n");
    }
    retry.disabled = !turns.length;
    clear.disabled = false;
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (runner.isBusy || !input.value.trim()) return;
    addTurn("user", input.value);
    input.value = "";
    input.focus();
    answer();
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  retry.addEventListener("click", () => {
    removeTurn();
    input.focus();
    answer();
  });
  clear.addEventListener("click", () => {
    runner.reset();
    while (turns.length) removeTurn();
    retry.disabled = true;
    input.focus();
  });
}

function chatRequest(turns) {
  const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
  const messages = [...system, ...turns];
  return ["v1/chat/completions", { ...readOptions(), messages, logprobs: true, top_logprobs: NUM_ALTERNATIVES }];
}
