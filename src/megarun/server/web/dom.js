// Building the page. Strings only ever become text nodes, so no model or user text is markup.

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Runs `change`, and keeps the end of `box` in sight unless the reader has scrolled away. */
export function following(box, change) {
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}
