// A conversation.

import { addAnswer, AnswerView, pager } from "./answers.js";
import { countTokens } from "./api.js";
import { chatRequest, setUpDialogue } from "./dialogue.js";
import { element } from "./dom.js";
import { Runner } from "./runner.js";
import { watchModel } from "./served.js";
import { fields, roomForAnswer } from "./settings.js";
import { bindDraft, state } from "./state.js";
import { show } from "./tooltip.js";

export function setUpChat(view) {
  const [form, input, list, retry, clear, undo] = [
    "form", "textarea", ".messages", ".retry", ".clear", ".undo",
  ].map((selector) => view.querySelector(selector));
  const part = state.chat;
  const setDraft = bindDraft(input, part);
  const runner = new Runner(view, (example) => {
    setDraft(example);
    send();
  });
  setUpDialogue();

  function renderButtons() {
    retry.disabled = runner.isBusy || !(part.exchanges.length || part.hasUnsent);
    clear.disabled = runner.isBusy;
    undo.hidden = !part.cleared;
  }

  /** Gives the view of the last answer. */
  function render() {
    const { scrollTop } = list;
    renderButtons();
    show(null);
    list.replaceChildren();
    const views = part.exchanges.map((exchange) => {
      const answer = exchange.answers[exchange.shown];
      const box = element("div", { className: "text", dir: "auto", tabIndex: 0 });
      const speed = element("p", { className: "speed" });
      const footer = element("footer", {}, speed, pager(exchange, render));
      list.append(
        message("user", element("div", { className: "text", dir: "auto" }, exchange.question)),
        message("assistant", element("p", { className: "note" }, answer.note), box, footer),
      );
      return new AnswerView(answer, box, speed);
    });
    list.scrollTop = scrollTop;
    return views.at(-1);
  }

  async function ask(earlier, question, store) {
    input.focus();
    const running = runner.run({
      scroller: list,
      prepare: (options, signal) => fit(earlier, question, options, signal),
      accept(answer) {
        store(answer);
        part.cleared = null;
        const shown = render();
        list.scrollTop = list.scrollHeight;
        return shown;
      },
    });
    renderButtons();
    const answer = await running;
    if (!answer) render(); // the model may have changed all the same
    return answer;
  }

  async function send() {
    const question = part.draft;
    if (runner.isBusy || !question.trim()) return;
    part.hasUnsent = !(await ask(part.exchanges, question, (answer) => {
      part.exchanges.push({ question, answers: [answer], shown: 0 });
      if (part.draft.startsWith(question)) setDraft(part.draft.slice(question.length));
    }));
    renderButtons();
  }

  async function answerAgain() {
    const last = part.exchanges.at(-1);
    if (!last) return;
    const { shown } = last;
    const answer = await ask(part.exchanges.slice(0, -1), last.question, (each) => addAnswer(last, each));
    if (answer && !answer.speed) {
      last.answers.pop(); // not one token came
      last.shown = shown;
      render();
    }
    renderButtons();
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  });
  retry.addEventListener("click", () => (part.hasUnsent && part.draft.trim() ? send() : answerAgain()));
  clear.addEventListener("click", () => {
    if (part.exchanges.length) Object.assign(part, { exchanges: [], cleared: part.exchanges });
    part.hasUnsent = false;
    runner.clearError();
    render();
    input.focus();
  });
  undo.addEventListener("click", () => {
    Object.assign(part, { exchanges: part.cleared, cleared: null });
    render();
    input.focus();
  });
  watchModel(() => runner.isBusy || render());
}

function message(role, ...parts) {
  return element("article", { className: `message ${role}`, ariaLabel: role }, ...parts);
}

/** The request with as many of the last exchanges as leave room for an answer. */
async function fit(earlier, question, options, signal) {
  const requestFrom = (first) => {
    const turns = earlier.slice(first).flatMap(({ question: content, answers, shown }) => {
      const { text } = answers[shown];
      // An empty turn would teach the model to give another.
      return text.trim() ? [{ role: "user", content }, { role: "assistant", content: text }] : [];
    });
    return chatRequest([...turns, { role: "user", content: question }], options);
  };
  const longest = state.info.max_length - roomForAnswer(options) - Number(options.add_bos);
  // A bisection that tries the whole conversation first.
  let [low, high] = [0, earlier.length];
  for (let first = 0; low < high; first = (low + high) >> 1) {
    if ((await countTokens(requestFrom(first), signal)) <= longest) high = first;
    else low = first + 1;
  }
  if (low === earlier.length && fields.system.value) {
    const bare = chatRequest([{ role: "user", content: "?" }], options);
    if ((await countTokens(bare, signal)) >= state.info.max_length) {
      throw new Error("The system message alone fills the model's context. Shorten it in the settings.");
    }
  }
  const note = low ? `The context is full, so the model no longer sees the first ${2 * low} messages.` : "";
  return { request: requestFrom(low), note };
}
