// NeMo's dialogue layout, for a model with no chat template or with attributes that steer it.

import { element } from "./dom.js";
import { fields, readOptions, slider } from "./settings.js";
import { NUM_ALTERNATIVES } from "./tokens.js";

const [SYSTEM, TURN, LABEL] = ["<extra_id_0>", "<extra_id_1>", "<extra_id_2>"];

export function setUpDialogue(page) {
  const panel = document.getElementById("dialogue");
  fields.user.value = page.user;
  fields.assistant.value = page.assistant;
  panel.append(...page.attributes.map(attributeControl));
  panel.hidden = false;
}

export function dialogueRequest(turns, page) {
  const values = page.attributes.map(({ key }, index) => `${key}:${fields[`attribute-${index}`].value}`);
  const label = values.length ? `${LABEL}${values.join(",")}\n` : "";
  const opening = (role) => `${TURN}${fields[role].value}\n${role === "assistant" ? label : ""}`;
  const history = turns.map(({ role, content }) => `${opening(role)}${content.trimEnd()}\n`);
  const system = fields.system.value.replace(/[^\n]$/, "$&\n");
  const prompt = `${SYSTEM}System\n${system}${history.join("")}${opening("assistant")}`;
  const options = readOptions();
  return ["v1/completions", { ...options, prompt, stop: [...options.stop, TURN], logprobs: NUM_ALTERNATIVES }];
}

function attributeControl({ name: label, choices, min, max, default: value }, index) {
  const name = `attribute-${index}`;
  if (!choices) return slider(label, name, { min, max, value });
  const options = choices.map((choice) => element("option", { selected: choice === value }, choice));
  return element("label", {}, label, element("select", { name }, ...options));
}
