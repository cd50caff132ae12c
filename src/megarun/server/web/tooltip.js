// A token's alternatives, by pointer, touch or arrow keys.

import { element } from "./dom.js";

const MARGIN = 8;
const MOVES = {
  ArrowRight: (spans, index) => spans[Math.min(index + 1, spans.length - 1)],
  ArrowLeft: (spans, index) => spans.at(index < 0 ? -1 : Math.max(index - 1, 0)),
  Home: (spans) => spans[0],
  End: (spans) => spans.at(-1),
};
const tooltip = document.getElementById("tooltip");
const tokensOf = new WeakMap();
let current = null;

/** `tokens` holds more than one where a character is split among them. */
export function attach(span, tokens) {
  tokensOf.set(span, tokens);
}

export function watchTokens() {
  document.addEventListener("pointerover", ({ target }) => show(target.closest(".token")));
  document.addEventListener("focusout", ({ relatedTarget }) => relatedTarget?.contains(current) || show(null));
  document.addEventListener("scroll", () => current && place(), true);
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") show(null);
    if (!(event.key in MOVES && event.target.matches(".text"))) return;
    const spans = [...event.target.querySelectorAll(".token")];
    const span = MOVES[event.key](spans, spans.indexOf(current));
    span?.scrollIntoView({ block: "nearest" });
    show(span);
    event.preventDefault();
  });
}

export function show(span) {
  current?.classList.remove("current");
  current = span;
  tooltip.hidden = !span;
  if (!span) return;
  span.classList.add("current");
  const tokens = tokensOf.get(span);
  const [{ label, logprob, alternatives }] = tokens;
  const rows = [...new Map([...alternatives, [label, logprob]])].sort((a, b) => b[1] - a[1]);
  const note = tokens.length > 1 ? `, for the first of ${tokens.length} tokens` : "";
  tooltip.replaceChildren(
    ...rows.map(([text, value]) => row(text, Math.exp(value), text === label)),
    element("p", { className: "hint" }, `Log-prob ${logprob.toFixed(3)}${note}`),
  );
  place();
}

function row(text, probability, isChosen) {
  const spelt = JSON.stringify(text).slice(1, -1).replaceAll(" ", "·").replaceAll('\\"', '"');
  const percent = probability < 1e-4 ? "<0.01" : (100 * probability).toFixed(probability < 0.01 ? 2 : 1);
  const node = element(
    "div",
    { className: isChosen ? "alternative chosen" : "alternative" },
    element("code", {}, spelt || "(part of a character)"),
    element("span", {}, `${percent}%`),
  );
  node.style.setProperty("--share", `${100 * probability}%`);
  return node;
}

function place() {
  const { left, top, bottom } = current.getBoundingClientRect();
  const fitsBelow = bottom + tooltip.offsetHeight + 2 * MARGIN < innerHeight;
  tooltip.style.left = `${Math.max(MARGIN, Math.min(left, innerWidth - tooltip.offsetWidth - MARGIN))}px`;
  tooltip.style.top = `${fitsBelow ? bottom + MARGIN : top - tooltip.offsetHeight - MARGIN}px`;
}
