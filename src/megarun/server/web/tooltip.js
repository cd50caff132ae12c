// A token's alternatives, by pointer, touch or arrow keys.

import { element } from "./dom.js";

const MARGIN = 8;
const MOVES = {
  ArrowRight: (spans, index) => spans[Math.min(index + 1, spans.length - 1)],
  ArrowLeft: (spans, index) => spans.at(index < 0 ? -1 : Math.max(index - 1, 0)),
  Home: (spans) => spans[0],
  End: (spans) => spans.at(-1),
};
const MIRRORED = { ArrowLeft: "ArrowRight", ArrowRight: "ArrowLeft" };
const tooltip = document.getElementById("tooltip");
const spanOf = new WeakMap();
let current = null;

/** `span` is `{text, logprob, tokens}`, with several tokens where a character is split among them. */
export function attach(node, span) {
  spanOf.set(node, span);
}

export function watchTokens() {
  // Text that scrolls under a resting pointer makes events too, which would undo the arrow keys.
  let pointer;
  const point = ({ type, target, screenX, screenY }) => {
    const node = target.closest(".token");
    const hasMoved = pointer !== `${screenX} ${screenY}`;
    pointer = `${screenX} ${screenY}`;
    if ((hasMoved || type === "pointerdown") && node !== current) show(node);
  };
  document.addEventListener("pointermove", point);
  document.addEventListener("pointerdown", point);
  document.addEventListener("focusout", ({ relatedTarget }) => relatedTarget?.contains(current) || show(null));
  document.addEventListener("scroll", () => current && place(), true);
  // It comes before the listener that stops an answer, so that Esc does one thing at a time.
  addEventListener("keydown", closeOnEscape, true);
  document.addEventListener("keydown", (event) => {
    if (!(event.key in MOVES && event.target.matches(".text"))) return;
    const spans = [...event.target.querySelectorAll(".token")];
    const key = (event.target.matches(":dir(rtl)") && MIRRORED[event.key]) || event.key;
    const span = MOVES[key](spans, spans.indexOf(current));
    span?.scrollIntoView({ block: "nearest" });
    show(span);
    event.preventDefault();
  });
}

function closeOnEscape(event) {
  if (event.key !== "Escape" || !current) return;
  show(null);
  event.stopPropagation();
}

export function show(span) {
  current?.classList.remove("current");
  current = span;
  tooltip.hidden = !span;
  if (!span) return;
  span.classList.add("current");
  const { text, tokens, logprob } = spanOf.get(span);
  const [first] = tokens;
  const isSplit = tokens.length > 1;
  const others = first.alternatives.filter(([label]) => label !== first.label);
  const rows = [[isSplit ? text : first.label, logprob, true], ...others].sort((a, b) => b[1] - a[1]);
  const note = isSplit ? `, for ${tokens.length} tokens together. The others could have begun in its place.` : "";
  tooltip.replaceChildren(
    ...rows.map(([label, value, isChosen]) => row(label, Math.exp(value), isChosen)),
    element("p", { className: "hint" }, `Log-prob ${logprob.toFixed(3)}${note}`),
  );
  place();
}

function row(text, probability, isChosen) {
  const whole = text.startsWith("bytes:\\x") ? "" : text;
  const spelt = JSON.stringify(whole).slice(1, -1).replaceAll(" ", "·").replaceAll('\\"', '"');
  const percent = probability < 1e-4 ? "<0.01" : (100 * probability).toFixed(probability < 0.01 ? 2 : 1);
  const node = element(
    "div",
    { className: isChosen ? "alternative chosen" : "alternative" },
    element("code", { dir: "auto" }, spelt || "(part of a character)"),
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
