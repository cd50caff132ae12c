// The sampling controls, their presets, and what is wrong with what was typed in them.

import { element } from "./dom.js";
import { watchModel } from "./served.js";
import { state } from "./state.js";

export const USUAL_LENGTH = 256;
const PRESETS = {
  Greedy: { temperature: 0, top_p: 1, top_k: 0 },
  Precise: { temperature: 0.1, top_p: 0.95, top_k: 50 },
  Balanced: { temperature: 0.75, top_p: 0.95, top_k: 50 },
  Creative: { temperature: 0.9, top_p: 0.95, top_k: 50 },
  Nucleus: { temperature: 0.8, top_p: 0.9, top_k: 0 },
  Unfiltered: { temperature: 1, top_p: 1, top_k: 0 },
};
// A slider covers the usual range, `min` to `max`. Its box takes from `least` to `most`.
const NUMBERS = {
  temperature: { label: "Temperature", value: 0.75, max: 2, step: 0.05, most: 1000 },
  top_p: { label: "Top-p", value: 0.95, max: 1, step: 0.01, most: 1 },
  top_k: { label: "Top-k", value: 50, max: 200 },
  min_p: { label: "Min-p", max: 1, step: 0.01, most: 1 },
  repetition_penalty: { label: "Repetition penalty", value: 1, min: 1, max: 2, step: 0.01, least: 0.01, most: 100 },
  max_tokens: { label: "Max new tokens", value: "", placeholder: "Auto", min: 1, max: 4096, least: 1 },
  min_tokens: { label: "Min new tokens", max: 256 },
};
const LABELS = {
  ...Object.fromEntries(Object.entries(NUMBERS).map(([name, { label }]) => [name, label])),
  seed: "Seed",
  add_bos: "BOS token",
  json_schema: "JSON schema",
};
const form = document.querySelector("#settings form");
export const fields = form.elements;
// For each box that can be wrong: its label, and a function from its text to its value that may throw.
const parsers = new WeakMap();

export function setUpSettings() {
  const controls = Object.entries(NUMBERS).map(([name, control]) => numberControl(name, control));
  document.getElementById("sliders").append(...controls);
  document.getElementById("presets").append(...Object.keys(PRESETS).map(presetButton));
  addParser(fields.seed, LABELS.seed, parseSeed);
  addParser(fields.json_schema, LABELS.json_schema, parseSchema);
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    if (target.name && target.name !== "preset") remember(target);
    if (target.ariaInvalid === "true") check(target);
    markPreset();
  });
  // Not while typing, since "0." is on the way to a number.
  form.addEventListener("change", ({ target }) => parsers.has(target) && check(target));
  watchModel(({ adapters, summary }) => {
    fields.adapter.replaceChildren(new Option("None", ""), ...adapters.map((name) => new Option(name)));
    fields.adapter.parentNode.hidden = !adapters.length;
    fields.add_bos.querySelector("[value=true]").disabled = summary.tokenizer.bos_id === null;
    if (fields.add_bos.selectedOptions[0].disabled) fields.add_bos.value = "";
    restoreSettings();
  });
}

function remember(control) {
  state.settings[control.name] = control.type === "checkbox" ? control.checked : control.value;
}

export function restoreSettings() {
  for (const [name, value] of Object.entries(state.settings)) {
    const control = fields[name];
    const isOffered = (option) => option.value === value && !option.disabled;
    if (!control || (control.options && ![...control.options].some(isOffered))) continue;
    control[control.type === "checkbox" ? "checked" : "value"] = value;
    control.dispatchEvent(new Event("input"));
    if (parsers.has(control)) check(control);
  }
  markPreset();
}

/** The fields of a request. Throws if a box is wrong, and says what is wrong beside each. */
export function readOptions() {
  const boxes = [...fields].filter((control) => parsers.has(control));
  const values = Object.fromEntries(boxes.map((box) => [box.name, check(box)]));
  if (values.min_tokens > (values.max_tokens ?? USUAL_LENGTH)) {
    if (values.max_tokens) complain(fields.min_tokens, `This is more than ${LABELS.max_tokens}.`);
    else values.max_tokens = values.min_tokens + USUAL_LENGTH;
  }
  if (values.min_tokens >= state.info.max_length) complain(fields.min_tokens, "This is more than the context holds.");
  const wrong = boxes.filter((box) => box.ariaInvalid === "true");
  if (wrong.length) {
    wrong[0].scrollIntoView({ block: "center" });
    throw new Error(`Correct ${wrong.map((box) => parsers.get(box).label).join(" and ")} in the settings.`);
  }
  return {
    ...Object.fromEntries(Object.entries(values).filter(([name, value]) => name in LABELS && value !== undefined)),
    ...(fields.adapter.value && { adapter: fields.adapter.value }),
    add_bos: fields.add_bos.value ? fields.add_bos.value === "true" : null,
    stop: fields.stop.value.split("\n").filter(Boolean).map((line) => line.replaceAll("\\n", "\n")),
  };
}

/** What a full context gives up for the answer. */
export function roomForAnswer({ max_tokens: length = USUAL_LENGTH, min_tokens: least }) {
  return Math.max(1, least, Math.min(length, state.info.max_length >> 2));
}

/** A refusal, with the controls' labels for the options' names. It also goes beside the first. */
export function inPageWords(message) {
  const names = new RegExp(`\\b(${Object.keys(LABELS).join("|")})\\b`, "g");
  const worded = message.replace(names, (name) => LABELS[name]).replace(/^./, (first) => first.toUpperCase());
  const box = fields[message.match(names)?.[0]];
  if (parsers.has(box)) complain(box, worded);
  return worded;
}

function addParser(box, label, parse) {
  const problem = element("p", { className: "problem", id: `problem-${box.name}` });
  parsers.set(box, { label, parse, problem });
  box.setAttribute("aria-describedby", problem.id);
  box.closest(".control").append(problem);
}

function check(box) {
  complain(box, "");
  try {
    return parsers.get(box).parse(box.value.trim());
  } catch (error) {
    return complain(box, error.message);
  }
}

function complain(box, message) {
  parsers.get(box).problem.textContent = message;
  box.ariaInvalid = String(Boolean(message));
}

function parseNumber(text, { step = 1, least = 0, most = 1e9, placeholder }) {
  if (!text && placeholder) return undefined;
  // "0,7" is a decimal comma, but "1,000" could be either.
  const spelt = step === 1 ? text : text.replace(/^(\d*),(\d\d?)$/, "$1.$2");
  const value = (step === 1 ? /^-?\d+$/ : /^(\d+\.?\d*|\.\d+)(e-?\d+)?$/i).test(spelt) ? Number(spelt) : NaN;
  if (value >= least && value <= most) return value;
  const range = most === 1e9 && !(value > most) ? `, ${least} or more` : ` from ${least} to ${most.toLocaleString("en")}`;
  throw new Error(`Write a ${step === 1 ? "whole " : ""}number${range}.`);
}

function parseSeed(text) {
  if (!text) return undefined;
  if (/^-?\d+$/.test(text) && BigInt(text) >= -(2n ** 63n) && BigInt(text) < 2n ** 64n) return BigInt(text);
  throw new Error("Write a whole number of up to 19 digits, or nothing.");
}

/** The text itself is sent, since parsing it here would round numbers and reorder keys. */
function parseSchema(text) {
  try {
    if (!text || JSON.parse(text)?.constructor === Object) return text || undefined;
  } catch {
    // The browser's own message speaks of tokens and positions.
  }
  throw new Error('Write one JSON object, such as {"type": "object"}.');
}

export function numberControl(name, control) {
  const { label, min = 0, max, step = 1, value = 0, placeholder = "" } = control;
  const id = `field-${name}`;
  const inputMode = step === 1 ? "numeric" : "decimal";
  // A box of type number would hide what it cannot read.
  const box = element("input", { type: "text", inputMode, id, name, value, placeholder });
  const range = element("input", { type: "range", min, max, step, ariaLabel: `${label} slider` });
  const node = element("div", { className: "slider control" }, element("label", { htmlFor: id }, label), box, range);
  const follow = () => {
    range.value = Number(box.value.replace(",", ".")) || min;
    range.style.setProperty("--filled", `${(100 * (range.value - min)) / (max - min)}%`);
  };
  addParser(box, label, (text) => parseNumber(text, control));
  box.addEventListener("input", follow);
  range.addEventListener("input", () => setNumber(box, range.value));
  follow();
  return node;
}

function setNumber(box, value) {
  box.value = value;
  box.dispatchEvent(new Event("input", { bubbles: true }));
}

function presetButton(name) {
  const radio = element("input", { type: "radio", name: "preset", value: name });
  radio.addEventListener("input", () => {
    for (const [option, value] of Object.entries(PRESETS[name])) setNumber(fields[option], value);
  });
  return element("label", {}, radio, name);
}

function markPreset() {
  const has = ([option, value]) => fields[option].value.trim() && Number(fields[option].value.replace(",", ".")) === value;
  for (const radio of fields.preset) radio.checked = Object.entries(PRESETS[radio.value]).every(has);
}
