// What `megarun inspect` says of the model.

import { element } from "./dom.js";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export function showModel(view, { summary, max_length, version, path, adapters }) {
  const { format, saved_layout, dtype, exports_as, architecture, tokenizer, memory } = summary;
  const settings = Object.entries(summary.settings).map(([name, { value, source }]) => [
    name,
    element("span", {}, spell(value), element("span", { className: "hint" }, ` from ${source}`)),
  ]);
  const layout = Object.entries(saved_layout).map(([axis, size]) => `${axis} ${size}`);
  const origin = { format, saved_layout: layout };
  view.replaceChildren(
    element(
      "div",
      { className: "figures" },
      figure(compact.format(summary.parameters), "parameters"),
      figure(spellBytes(memory.weights_bytes), `of ${dtype} weights`),
      figure(architecture.num_layers, "layers"),
      figure(max_length.toLocaleString("en"), "tokens of context"),
    ),
    ...summary.notes.map((note) => element("p", { className: "card note" }, note)),
    table("Checkpoint", {
      save: version,
      path,
      // The summary is of the save that the server began with.
      ...(path === summary.path ? origin : { first_loaded_from: summary.path }),
      adapters,
      exports_as,
      cache_per_token: ["cpu", "gpu"].map(
        (device) => `${spellBytes(memory[`${device}_cache_bytes_per_token`])} on a ${device.toUpperCase()}`,
      ),
      skipped: summary.skipped,
      ignored_tensors: summary.ignored_tensors.length || null,
    }),
    table("Architecture", architecture, "card paired"),
    table("Tokenizer", tokenizer),
    element("details", { className: "card" }, element("summary", {}, "Saved settings"), list(settings)),
  );
}

function figure(value, caption) {
  return element("p", { className: "card" }, element("strong", {}, value), caption);
}

function table(title, values, className = "card") {
  const rows = Object.entries(values)
    .filter(([, value]) => value !== null && value.length !== 0)
    .map(([name, value]) => [name.replace(/[_.]/g, " "), spell(value)]);
  return element("section", { className }, element("h2", {}, title), list(rows));
}

function list(rows) {
  const pair = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return element("dl", {}, ...rows.map(pair));
}

function spell(value) {
  if (Array.isArray(value)) return value.map(spell).join(", ");
  if (typeof value === "boolean") return value ? "yes" : "no";
  return typeof value === "string" ? value : JSON.stringify(value);
}

function spellBytes(count) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log10(count || 1) / 3), units.length - 1);
  return `${Number((count / 1000 ** power).toPrecision(3))} ${units[power]}`;
}
