// The sampling controls and their presets.

import { element } from "./dom.js";

const PRESETS = {
  Greedy: { temperature: 0, top_p: 1, top_k: 0 },
  Precise: { temperature: 0.1, top_p: 0.95, top_k: 50 },
  Balanced: { temperature: 0.75, top_p: 0.95, top_k: 50 },
  Creative: { temperature: 0.9, top_p: 0.95, top_k: 50 },
  Nucleus: { temperature: 0.8, top_p: 0.9, top_k: 0 },
  Unfiltered: { temperature: 1, top_p: 1, top_k: 0 },
};
const form = document.querySelector("#settings form");
export const fields = form.elements;

export function setUpSettings(info) {
  const longest = Math.min(info.max_length, 4096);
  // A slider covers the usual range. Its box takes any number, which the server then checks.
  document.getElementById("sliders").append(
    slider("Temperature", "temperature", { max: 2, step: 0.05 }),
    slider("Top-p", "top_p", { max: 1, step: 0.01 }),
    slider("Top-k", "top_k", { max: 200 }),
    slider("Min-p", "min_p", { max: 1, step: 0.01 }),
    slider("Repetition penalty", "repetition_penalty", { min: 1, max: 2, step: 0.01, value: 1 }),
    slider("Max new tokens", "max_tokens", { min: 1, max: longest, value: Math.min(256, longest >> 1) }),
    slider("Min new tokens", "min_tokens", { max: Math.min(256, longest) }),
  );
  document.getElementById("presets").append(...Object.keys(PRESETS).map(presetButton));
  form.addEventListener("input", markPreset);
  form.addEventListener("submit", (event) => event.preventDefault());
  applyPreset("Balanced");
}

/** The fields of a request. An empty box leaves its option at the server's default. */
export function readOptions() {
  const boxes = [...form.querySelectorAll("#sliders input[name]"), fields.seed];
  const numbers = boxes.filter((box) => box.value).map((box) => [box.name, Number(box.value)]);
  return {
    ...Object.fromEntries(numbers),
    add_bos: fields.add_bos.value ? fields.add_bos.value === "true" : null,
    stop: fields.stop.value.split("\n").filter(Boolean).map((line) => line.replaceAll("\\n", "\n")),
  };
}

export function slider(label, name, { min = 0, max, step = 1, value = 0 }) {
  const id = `field-${name}`;
  const box = element("input", { type: "number", id, name, step: "any", value });
  const range = element("input", { type: "range", min, max, step, ariaLabel: `${label} slider` });
  const follow = () => {
    range.value = box.value;
    range.style.setProperty("--filled", `${(100 * (range.value - min)) / (max - min)}%`);
  };
  box.addEventListener("input", follow);
  range.addEventListener("input", () => setNumber(box, range.value));
  follow();
  return element("div", { className: "slider" }, element("label", { htmlFor: id }, label), box, range);
}

function setNumber(box, value) {
  box.value = value;
  box.dispatchEvent(new Event("input"));
}

function presetButton(name) {
  const radio = element("input", { type: "radio", name: "preset", value: name });
  radio.addEventListener("input", () => applyPreset(name));
  return element("label", {}, radio, name);
}

function applyPreset(name) {
  for (const [option, value] of Object.entries(PRESETS[name])) setNumber(fields[option], value);
  markPreset();
}

function markPreset() {
  for (const radio of fields.preset) {
    const values = Object.entries(PRESETS[radio.value]);
    radio.checked = values.every(([option, value]) => Number(fields[option].value) === value);
  }
}
