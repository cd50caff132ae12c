"""Long prompts, conversations' scores, event loops, and callers that must not harm each other."""

import asyncio
import math
import os
import signal
from dataclasses import replace
from unittest import mock

import pytest

from megarun import (
    ContextLengthError,
    DivergedError,
    EngineError,
    OptionError,
    Options,
    PromptError,
)
from support.backends import make_ops
from support.markup import ByteTokenizer, scripted_model
from support.models import LLAMA, random_checkpoint, run_on
from support.scripted import table_model

CHATML = (
    "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<end> {% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
DIALOGUE = [
    {"role": role, "content": content}
    for role, content in zip(["user", "assistant"] * 2, ["a", "a", "é", "bé"], strict=True)
]
SEEDED = Options(max_tokens=12, seed=0, ignore_eos=True)


def model_with(template):
    tokenizer = ByteTokenizer(template)
    config = replace(LLAMA, vocab_size=tokenizer.vocab_size)
    return run_on(make_ops("cpu"), random_checkpoint(config, tokenizer), max_length=100)


@pytest.fixture(scope="module")
def llm():
    return model_with(CHATML)


def scored_text(llm, score):
    pairs = zip(score.token_ids, score.logprobs, strict=True)
    return llm.tokenizer.decode(token_id for token_id, logprob in pairs if logprob is not None)


def test_a_conversation_is_scored_on_the_assistants_turns(llm):
    score, plain = llm.score([DIALOGUE, "text"], top_logprobs=1)
    assert scored_text(llm, score) == "a<end> bé<end> "
    logprobs = llm.logits(score.token_ids).log_softmax(-1)
    for position, logprob in enumerate(score.logprobs):
        if logprob is not None:
            expected = logprobs[position - 1, score.token_ids[position]].item()
            assert logprob == pytest.approx(expected, abs=1e-5)
    assert plain == llm.score("text", top_logprobs=1)[0]
    with pytest.raises(PromptError, match="no turn of the assistant's"):
        llm.score(DIALOGUE[:1])
    with pytest.raises(OptionError, match="stride"):
        llm.score(DIALOGUE, stride=5)


def test_a_template_that_rewrites_earlier_turns():
    last_thinks = "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
    llm = model_with(CHATML.replace("{{ m.content }}", last_thinks + "{{ m.content }}"))
    assert scored_text(llm, llm.score(DIALOGUE)[0]) == "a<end> <think></think>bé<end> "
    llm.tokenizer.chat_template = llm.tokenizer.chat_template.replace("<end> ", "")
    assert scored_text(llm, llm.score(DIALOGUE)[0]) == "a<think></think>bé"


def test_an_overflow_has_its_own_class_and_numbers(llm):
    with pytest.raises(ContextLengthError, match="at index 1") as caught:
        llm.generate(["a", "a" * 90], max_tokens=20)
    assert vars(caught.value) == {"prompt_tokens": 90, "max_length": 100, "max_tokens": 20}
    results = llm.generate(["a", "a" * 95], SEEDED, clamp_max_tokens=True)
    assert [len(result.token_ids) for result in results] == [12, 5]
    with pytest.raises(ContextLengthError):
        llm.generate("a" * 100, SEEDED, clamp_max_tokens=True)


def test_a_huge_text_is_never_tokenised_whole(llm):
    huge = "abc" * 1_000_000
    calls = [
        lambda: llm.generate(huge),
        lambda: llm.chat([{"role": "user", "content": huge}]),
        lambda: llm.score(huge),
        lambda: llm.score("a", context=huge),
        lambda: llm.score([{"role": "assistant", "content": huge}]),
        lambda: llm.step_rewards(huge, "c", ["a", "b"]),
        lambda: llm.logits(huge),
    ]
    with mock.patch.object(llm.tokenizer, "encode", wraps=llm.tokenizer.encode) as encode:
        for call in calls:
            with pytest.raises(ContextLengthError, match="characters"):
                call()
        (short,) = llm.generate(huge, SEEDED, truncate_prompt_tokens=4)
        (fitted,) = llm.generate(huge, SEEDED, truncate_prompt_tokens=-1)
    assert sum(len(call.args[0]) for call in encode.call_args_list) < len(huge) / 4
    assert short.prompt_token_ids == list(b"cabc")
    assert fitted.prompt_token_ids == list(huge[-88:].encode())


def test_which_stop_matched():
    llm = scripted_model(ByteTokenizer(), "abc")
    assert llm.generate("x")[0].stop_reason == llm.tokenizer.eos_id
    assert llm.generate("x", stop=["z", "bc"])[0].stop_reason == "bc"
    assert llm.generate("x", max_tokens=2)[0].stop_reason is None


def test_a_diverged_model_is_blamed():
    llm = table_model([math.nan] * 8)
    for call in (llm.generate, llm.score):
        with pytest.raises(DivergedError):
            call([1, 2])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"skip_special_tokens": True}, "keep_special_tokens, which is its opposite"),
        ({"adapter": "a"}, "without adapters"),
        ({"expert_routes": True}, "no experts"),
        ({"truncate_prompt_tokens": 0}, "at least 1"),
    ],
)
def test_what_cannot_be_honoured_is_named(llm, options, words):
    with pytest.raises(OptionError, match=words):
        llm.generate("a", **options)


def test_a_salt_keeps_cached_prefixes_apart(llm):
    salts = ["one", "two", "one"]
    hits = [llm.generate("s" * 80, SEEDED, cache_salt=salt)[0].num_cached_tokens for salt in salts]
    assert [count > 0 for count in hits] == [False, False, True]


def test_coroutines_share_batches_and_get_the_same_answers(llm):
    prompts = [f"prompt {number}" for number in range(40)]

    async def streamed():
        return "".join([delta.text async for delta in llm.astream(DIALOGUE[:1], SEEDED)])

    async def main():
        calls = [llm.agenerate(prompt, SEEDED) for prompt in prompts]
        return await asyncio.gather(*calls, llm.achat(DIALOGUE[:1], SEEDED), streamed())

    steps_before = llm.stats.num_steps
    *results, chat, text = asyncio.run(main())
    assert llm.stats.num_steps - steps_before < 40 * 12 / 2
    assert [result for (result,) in results] == llm.generate(prompts, SEEDED)
    assert chat == llm.chat(DIALOGUE[:1], SEEDED)
    assert text == chat[0].text


def test_a_coroutine_that_leaves_or_fails_does_so_alone(llm):
    async def main():
        left = llm.astream("a", SEEDED, max_tokens=90)
        await anext(left)
        with mock.patch.object(llm.driver, "cancel", wraps=llm.driver.cancel) as cancel:
            await left.aclose()
            with pytest.raises(OptionError):
                await llm.agenerate("a", regex="(")
            results = await llm.agenerate("b", SEEDED)
        assert any(call.args[0] for call in cancel.call_args_list)
        return results

    assert asyncio.run(main()) == llm.generate("b", SEEDED)
    assert llm.driver.engine.is_idle


def test_ctrl_c_ends_only_the_call_that_it_interrupts(llm):
    (expected,), stream = llm.generate("a", SEEDED), llm.stream("a", SEEDED)
    token_ids, executor = next(stream).token_ids, llm.driver.engine.executor
    launch = executor.launch

    def interrupted(plan):
        signal.raise_signal(signal.SIGINT)
        return launch(plan)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(executor, "launch", interrupted), pytest.raises(KeyboardInterrupt):
        llm.generate("b", SEEDED)
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    assert token_ids + [i for delta in stream for i in delta.token_ids] == expected.token_ids


def test_a_forked_child_is_refused_the_parents_ranks():
    llm = scripted_model(ByteTokenizer(), "abc")
    with mock.patch("os.getpid", return_value=os.getpid() + 1):
        with pytest.raises(EngineError, match="forked child"):
            llm.generate("x")
        llm.close()
    assert llm.generate("x")[0].text == "abc"


def test_exclusive_work_waits_for_running_and_paused_requests(llm):
    running, later = (llm.frontend.generate("a", SEEDED) for _ in range(2))
    llm.driver.submit(running)
    llm.driver.pause(running)
    before = llm.version
    with mock.patch.object(llm.driver, "version", before):
        with llm.driver.exclusive():
            llm.driver.version = "next"
        assert running.result().version == before
        assert next(llm.driver.run([later])).result().version == "next"
