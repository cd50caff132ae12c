// What the server is serving, which changes with a restart or a new save.

import { call, readJson } from "./api.js";
import { state } from "./state.js";

const listeners = [];

/** Calls `listener` now, and whenever the model changes. */
export function watchModel(listener) {
  listeners.push(listener);
  listener(state.info);
}

export async function refreshModel(signal) {
  const info = await readJson(await call("info", { signal }));
  if (JSON.stringify(info) === JSON.stringify(state.info)) return;
  state.info = info;
  for (const listener of listeners) listener(info);
}

/** The model's name, and its save's if that says more. */
export function describeModel(version = state.info.version) {
  const { name } = state.info;
  return !version || name.endsWith(version) ? name : `${name} · ${version.replace(/^([0-9a-f]{7})[0-9a-f]{33}$/, "$1")}`;
}
