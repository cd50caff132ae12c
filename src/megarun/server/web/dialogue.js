// How turns become a prompt: by the model's chat template, or by a layout of the page's own.

import { element } from "./dom.js";
import { watchModel } from "./served.js";
import { fields, numberControl, restoreSettings, USUAL_LENGTH } from "./settings.js";
import { state } from "./state.js";
import { NUM_ALTERNATIVES } from "./tokens.js";

const [SYSTEM, TURN, LABEL] = ["<extra_id_0>", "<extra_id_1>", "<extra_id_2>"];
const CHAT_LENGTH = 4096; // a chat model ends its turn by itself, but may reason first
const LAYOUTS = { plain: plainLayout, nemo: nemoLayout };
const byId = (id) => document.getElementById(id);

export function setUpDialogue() {
  watchModel(({ page, summary }) => {
    const hasTemplate = summary.tokenizer.has_chat_template;
    const isNemos = page.attributes.length || (page.chat && !hasTemplate);
    const choices = { template: "Chat template", plain: "Plain dialogue", nemo: "NeMo's dialogue" };
    if (!hasTemplate) delete choices.template;
    // A layout that stood in for a template is no choice against one.
    if (state.hadTemplate === false && hasTemplate) delete state.settings.layout;
    state.hadTemplate = hasTemplate;
    fields.layout.replaceChildren(...Object.entries(choices).map(([value, name]) => new Option(name, value)));
    if (isNemos) fields.layout.value = "nemo";
    for (const name of ["system", "user", "assistant"]) fields[name].value = page[name];
    byId("attributes").replaceChildren(...page.attributes.map(attributeControl));
    restoreSettings();
    showLayout();
  });
  fields.layout.form.addEventListener("input", showLayout);
}

function showLayout() {
  const layout = LAYOUTS[fields.layout.value];
  byId("dialogue").hidden = !layout;
  byId("attributes").hidden = layout !== nemoLayout;
  byId("no-template").hidden = state.info.summary.tokenizer.has_chat_template;
  if (layout) byId("layout-sample").textContent = layout([{ role: "user", content: "…" }]).prompt;
}

export function chatRequest(turns, options) {
  const layout = LAYOUTS[fields.layout.value];
  if (layout) {
    const { prompt, stop } = layout(turns);
    return { max_tokens: USUAL_LENGTH, ...options, prompt, stop: [...options.stop, ...stop], logprobs: NUM_ALTERNATIVES };
  }
  const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
  const asked = { logprobs: true, top_logprobs: NUM_ALTERNATIVES, include_reasoning: true };
  return { max_tokens: CHAT_LENGTH, ...options, messages: [...system, ...turns], ...asked };
}

function plainLayout(turns) {
  const opening = (role) => `${fields[role].value}:`;
  const system = fields.system.value && `${fields.system.value.trimEnd()}\n\n`;
  const history = turns.map(({ role, content }) => `${opening(role)} ${content.trim()}\n`);
  const stop = ["user", "assistant"].map((role) => `\n${opening(role)}`);
  return { prompt: `${system}${history.join("")}${opening("assistant")}`, stop };
}

function nemoLayout(turns) {
  const values = state.info.page.attributes.map(({ key }) => `${key}:${fields[`attribute-${key}`].value.trim()}`);
  const label = values.length ? `${LABEL}${values.join(",")}\n` : "";
  const opening = (role) => `${TURN}${fields[role].value}\n${role === "assistant" ? label : ""}`;
  const history = turns.map(({ role, content }) => `${opening(role)}${content.trimEnd()}\n`);
  const system = fields.system.value.replace(/[^\n]$/, "$&\n");
  return { prompt: `${SYSTEM}System\n${system}${history.join("")}${opening("assistant")}`, stop: [SYSTEM, TURN, LABEL] };
}

function attributeControl({ name: label, key, choices, min, max, default: value }) {
  const name = `attribute-${key}`;
  if (!choices) return numberControl(name, { label, value, min, max, least: min, most: max });
  const options = choices.map((choice) => element("option", { selected: choice === value }, choice));
  return element("label", {}, label, element("select", { name }, ...options));
}
