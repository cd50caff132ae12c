// Calls to the server.

// Relative, so that the page works under a proxy's prefix; and without any login in the address.
const BASE = location.origin + location.pathname;
const CUT = "The connection to the server was lost. The answer so far is kept.";
const STATUS_WORDS = {
  401: "The server needs a login. Reload the page to give it; your text is kept.",
  413: "That is more text than the server takes at once.",
  429: "The server is busy. Try again in a moment.",
  502: "The server cannot be reached.",
  504: "The server cannot be reached.",
};

export class Refusal extends Error {
  constructor(status, error) {
    super(STATUS_WORDS[status] ?? error?.message ?? `The server answered with status ${status}.`);
    Object.assign(this, { status, code: error?.code });
  }
}

export async function call(path, init) {
  const reply = await fetch(new URL(path, BASE), init).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (reply.ok) return reply;
  throw new Refusal(reply.status, (await reply.json().catch(() => null))?.error);
}

export async function readJson(reply) {
  return reply.json().catch(() => {
    throw new Error("The server's reply could not be read.");
  });
}

function post(path, { seed, ...fields }, signal) {
  // A seed can have more digits than a number holds.
  const body = `{${seed === undefined ? "" : `"seed":${seed},`}${JSON.stringify(fields).slice(1)}`;
  return call(path, { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });
}

/** Of `{prompt}` or `{messages}`. Infinity for more than the server will count. */
export async function countTokens({ prompt, messages }, signal) {
  try {
    const fields = messages ? { messages } : { prompt, add_special_tokens: true };
    return (await readJson(await post("tokenize", fields, signal))).count;
  } catch (error) {
    if (error.status === 413 || error.code === "context_length_exceeded") return Infinity;
    throw error;
  }
}

/** Once the server accepts, the pieces of its answer. */
export async function generate(fields, signal) {
  const path = fields.messages ? "v1/chat/completions" : "v1/completions";
  return readPieces(await post(path, { ...fields, stream: true }, signal), fields.echo);
}

async function* readPieces(reply, echoes) {
  const decoder = new TextDecoder();
  for await (const event of readEvents(reply)) {
    if (event.error) throw new Refusal(500, event.error);
    const [{ text, delta, logprobs, token_ids: ids = [], finish_reason: finishReason }] = event.choices;
    yield {
      text: text ?? delta.content ?? "",
      newText: echoes ? afterEcho(text, logprobs, ids.length) : (text ?? delta.content ?? ""),
      reasoning: delta?.reasoning ?? "",
      tokens: !logprobs ? [] : delta ? chatTokens(logprobs, decoder) : completionTokens(logprobs),
      numNew: ids.length,
      version: event.weights_version,
      finishReason,
    };
    echoes = false;
  }
}

function afterEcho(text, { text_offset: offsets }, numNew) {
  return numNew ? [...text].slice(offsets.at(-numNew)).join("") : "";
}

async function* readEvents(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(CUT);
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}

function completionTokens({ tokens, token_logprobs, top_logprobs }) {
  return tokens.map((text, index) => ({
    text,
    label: text,
    logprob: token_logprobs[index],
    alternatives: Object.entries(top_logprobs[index] ?? {}),
  }));
}

function chatTokens({ content }, decoder) {
  return content.map(({ token, bytes, logprob, top_logprobs }) => ({
    text: decoder.decode(Uint8Array.from(bytes), { stream: true }),
    label: token,
    logprob,
    alternatives: top_logprobs.map((each) => [each.token, each.logprob]),
  }));
}
