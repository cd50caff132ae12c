// Calls to the server.

// Relative, so that the page works under a proxy's prefix; and without any login in the address.
const BASE = location.origin + location.pathname;

export async function call(path, init) {
  const reply = await fetch(new URL(path, BASE), init).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${reply.status}.`);
}

/** The pieces of a completion or a chat's answer, as `{text, tokens, numNew, finishReason}`. */
export async function* generate(path, fields, signal) {
  const headers = { "Content-Type": "application/json" };
  const body = JSON.stringify({ ...fields, stream: true });
  const reply = await call(path, { method: "POST", headers, body, signal });
  const decoder = new TextDecoder();
  for await (const event of readEvents(reply)) {
    if (event.error) throw new Error(event.error.message);
    const [choice] = event.choices;
    yield {
      text: choice.text ?? choice.delta.content,
      tokens: choice.delta ? chatTokens(choice.logprobs, decoder) : completionTokens(choice.logprobs),
      numNew: choice.token_ids.length,
      finishReason: choice.finish_reason,
    };
  }
}

async function* readEvents(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer had ended.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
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
