// Everything that a person typed or got. It belongs to the tab, and outlasts a reload.

const KEY = `megarun-1 ${location.pathname}`;

export const state = {
  info: null, // what /info last said
  settings: {}, // the controls that were changed, by name
  // `cleared` is what Undo brings back.
  playground: { draft: "", answers: [], shown: 0, cleared: null },
  // Each exchange is {question, answers, shown}. After a Send that failed, Retry sends it again.
  chat: { draft: "", exchanges: [], cleared: null, hasUnsent: false },
  ...stored(),
};

function stored() {
  try {
    return JSON.parse(sessionStorage.getItem(KEY));
  } catch {
    return null;
  }
}

/** False if the browser has no room. Probabilities are most of the size, so they go first. */
export function save() {
  for (const replacer of [null, (key, value) => (key === "tokens" ? [] : value)]) {
    try {
      sessionStorage.setItem(KEY, JSON.stringify(state, replacer));
      return true;
    } catch {
      continue;
    }
  }
  return false;
}

/** Keeps `input` and `part.draft` equal. Gives a function that sets both. */
export function bindDraft(input, part) {
  input.value = part.draft;
  input.addEventListener("input", () => (part.draft = input.value));
  return (text) => (input.value = part.draft = text);
}

addEventListener("beforeunload", (event) => save() || event.preventDefault());
// A phone can discard a hidden tab without unloading it.
document.addEventListener("visibilitychange", save);
