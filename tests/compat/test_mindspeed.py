import sys
from unittest import mock

import pytest
import torch
from pytest import approx
from torch.testing import assert_close

from megarun.compat.mindspeed import (
    GPTModelInfer,
    MegatronModuleForCausalLM,
    get_args,
    initialize_megatron,
)
from support.fixtures import QWEN2, Fixture
from support.serving import PROMPT, QUESTION

pytestmark = pytest.mark.slow  # their references need transformers, which is slow to import

IDS, GREEDY = QWEN2.expected["input_ids"], QWEN2.expected["greedy"]
PROMPTS = ["The baker counts", "12 yellow boats"]
CLOSE = {"atol": 1e-4, "rtol": 0}


def model_provider(pre_process=True, post_process=True):
    raise AssertionError("it would need Megatron")


@pytest.fixture
def twin(twin_of):
    return twin_of(QWEN2)


@pytest.fixture(scope="module")
def model(without_args, architecture_flags):
    flags = [
        *("--use-mcore-models", "--tensor-model-parallel-size", 2, "--use-fused-rmsnorm"),
        *("--tokenizer-type", "PretrainedFromHF", "--tokenizer-name-or-path", without_args),
        *("--add-qkv-bias", "--padded-vocab-size", 512, "--load", without_args),
        *("--placeholder-token", "\n", "--reward-tokens", "+", "-"),
    ]
    with mock.patch.object(sys, "argv", ["inference.py", *map(str, architecture_flags + flags)]):
        return MegatronModuleForCausalLM.from_pretrained(model_provider=model_provider)


@pytest.fixture(scope="module")
def ending(tiny):
    with mock.patch.object(sys, "argv", ["inference.py"]):
        return MegatronModuleForCausalLM.from_pretrained(model_provider, tiny.folder)


def as_lists(value):
    return (
        list(map(as_lists, value))
        if isinstance(value, list | tuple)
        else torch.as_tensor(value).tolist()
    )


def test_each_form_of_ids_gives_megatrons_tokens(model):
    assert isinstance(model, GPTModelInfer)
    asked = {"max_new_tokens": 16, "detokenize": False, "top_k": 50, "temperature": 5.0}
    for one in (IDS[0, :8], IDS[:1, :8], IDS[0, :8].tolist(), IDS[:1, :8].tolist()):
        assert torch.equal(model.generate(one, **asked), GREEDY[0])
    for two in (IDS[:, :8], IDS[:, :8].tolist()):
        assert torch.equal(torch.stack(model.infer_model.generate(two, True, **asked)), GREEDY)


def test_keywords_stand_in_for_flags(without_args):
    settings = {
        "num_layers": 4,
        "hidden_size": 64,
        "ffn_hidden_size": 96,
        "num_attention_heads": 8,
        "num_query_groups": 2,
        "swiglu": True,
        "normalization": "RMSNorm",
        "seq_length": 64,
        "position_embedding_type": "rope",
        "rotary_base": 1e6,
        "norm_epsilon": 1e-6,
    }
    sys.argv += ["--num-layers", "9"]
    initialize_megatron(args_defaults={"no_load_rng": True})
    model = MegatronModuleForCausalLM.from_pretrained(model_provider, without_args, **settings)
    assert torch.equal(model.generate(IDS[0, :8], max_length=24, detokenize=False), GREEDY[0])
    assert get_args().num_layers == 4


def test_no_path_is_an_error():
    with pytest.raises(ValueError, match="--load"):
        MegatronModuleForCausalLM.from_pretrained(model_provider)


def test_text(model, twin):
    one, two = (twin.text(prompt, 6) for prompt in PROMPTS)
    assert model.generate(PROMPTS, max_new_tokens=6, max_length=2) == [one, two]
    assert model.generate(PROMPTS[:1], max_new_tokens=6) == one
    whole = model.generate(PROMPTS, max_new_tokens=6, include_input=True)
    assert whole == [PROMPTS[0] + one, PROMPTS[1] + two]
    assert model.generate(PROMPTS[0], max_new_tokens=6, tokenizer=twin.tokenizer) == one


def test_log_probs_are_whole_distributions(model, twin):
    asked = {"max_new_tokens": 5, "return_output_log_probs": True}
    _, first = model.generate(IDS[0, :8], **asked, do_sample=True, top_k=3, temperature=0.5)
    assert_close(first[0], QWEN2.expected["logits"][0, 7].log_softmax(-1), **CLOSE)
    _, tables = model.generate(IDS[:, :8], **asked)
    for prompt, new, table in zip(IDS[:, :8].tolist(), GREEDY.tolist(), tables, strict=True):
        assert_close(table, twin.table(prompt + new[:4])[7:], **CLOSE)


def test_rows_that_stop(ending, tiny):
    bos, eos, asked = tiny.tokenizer.bos_token_id, tiny.eos_id, {"max_new_tokens": 4}
    other = tiny.generate([bos, *tiny.encode(PROMPT)], 4)
    assert ending.generate(QUESTION, **asked) == ""
    asked["detokenize"] = False
    assert ending.generate(QUESTION, **asked, truncate=True).tolist() == [eos]
    assert as_lists(ending.generate([QUESTION, PROMPT], **asked)) == [[eos] * 4, other]
    assert ending.generate([QUESTION, PROMPT], **asked, truncate=True) == [[eos], other]
    _, tables = ending.generate([QUESTION, PROMPT], **asked, return_output_log_probs=True)
    assert list(map(len, tables)) == [1, 4]


def test_overrides_last_for_one_call(ending, tiny):
    asked = {"max_new_tokens": 4, "detokenize": False}
    plain = tiny.generate([tiny.tokenizer.bos_token_id, *tiny.encode(PROMPT)], 4)
    assert ending.generate(PROMPT, **asked, eos_token_id=[0, plain[1]]).tolist() == plain[:2]
    assert len(ending.generate(QUESTION, **asked, eos_token_id=0, pad_token_id=1)) == 4
    other_start = ending.generate(PROMPT, **asked, bos_token_id=7)
    assert other_start.tolist() == tiny.generate([7, *tiny.encode(PROMPT)], 4)
    assert ending.generate(PROMPT, **asked).tolist() == plain


@pytest.mark.parametrize("prompts", [PROMPT, [QUESTION, PROMPT]], ids=["one", "two"])
def test_a_stream_is_cumulative(prompts, ending):
    asked = {"detokenize": False, "return_output_log_probs": True}
    steps = list(ending.generate(prompts, **asked, max_new_tokens=4, stream=True))
    plain = [ending.generate(prompts, **asked, max_new_tokens=count) for count in (1, 2, 3, 4)]
    assert as_lists(steps) == as_lists(plain)


def test_leaving_a_stream_frees_the_engine(ending):
    stream = ending.generate([PROMPT] * 2, max_new_tokens=500, stream=True)
    assert len(next(stream)) == 2
    stream.close()
    assert ending.llm.driver.engine.is_idle


def test_sampling_differs_between_rows_and_calls(model):
    first, second = (model.generate(["The"] * 2, do_sample=True, max_length=12) for _ in "ab")
    assert len({*first, *second}) == 4
    assert len({model.generate("The", do_sample=True, max_length=12, seed=3) for _ in "ab"}) == 1


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_beams_return_sums_at_their_temperature(temperature, model, twin):
    expected = twin.model.generate(
        IDS[:1, :8],
        max_new_tokens=5,
        num_beams=3,
        num_return_sequences=2,
        length_penalty=0.0,
        output_scores=True,
        return_dict_in_generate=True,
        logits_processor=[lambda _, logprobs: (logprobs / temperature).log_softmax(-1)],
    )
    asked = {"max_new_tokens": 5, "num_beams": 3, "temperature": temperature, "top_k": 1}
    asked |= {"detokenize": False, "return_output_log_probs": True, "length_penalty": 2.0}
    rows, scores = model.generate(IDS[0, :8], **asked, num_return_sequences=2)
    assert torch.equal(torch.stack(rows), expected.sequences[:, 8:])
    assert_close(scores, expected.sequences_scores[:, None], **CLOSE)
    *earlier, (row, score) = model.generate(IDS[0, :8], **asked, stream=True)
    assert (len(earlier), row.tolist()) == (4, rows[0].tolist())
    assert_close(score, expected.sequences_scores[:1], **CLOSE)


def test_templates():
    fixture = Fixture("nemo2-llama32-tp2")
    model = MegatronModuleForCausalLM.from_pretrained(None, fixture.path, hf_chat_template=True)
    chat = fixture.about["tokenizer"]["chat"]
    asked = {"max_new_tokens": 1, "detokenize": False, "include_input": True}
    assert model.generate(chat["messages"], **asked).tolist()[:-1] == chat["ids"]
    asked |= {"hf_chat_template": False, "prompt_type": "llama3"}
    for prompt in (chat["messages"], chat["messages"][0]["content"]):
        assert model.generate(prompt, **asked).tolist()[:-1] == chat["ids"]


def test_the_qwen_template(model, twin):
    tokenizer = type(twin.tokenizer).from_pretrained(twin.folder)
    stand_ins = {"<|im_start|>": "#", "<|im_end|>": "$"}  # the fixture has neither

    def encode(text, add_special_tokens):
        for token, letter in stand_ins.items():
            text = text.replace(token, letter)
        return twin.encode(text)

    tokenizer.encode = encode
    asked = {"max_new_tokens": 1, "include_input": True, "detokenize": False}
    row = model.generate("Hi", prompt_type="qwen", tokenizer=tokenizer, **asked)
    assert (
        twin.decode(row[:-1]) == "#system\nYou are a helpful assistant.$\n#user\nHi$\n#assistant\n"
    )


def test_score(model, twin):
    texts = ["The baker\ncounts 12\n", "yellow boats"]
    (marker,), rewards = twin.encode("\n"), twin.encode("+") + twin.encode("-")
    for text, scores in zip(texts, model.infer_model.score(texts), strict=True):
        token_ids = twin.encode(text) + [marker] * ("\n" not in text)
        places = [place - 1 for place, token_id in enumerate(token_ids) if token_id == marker]
        assert_close(scores, twin.table(token_ids)[places][:, rewards].softmax(-1)[:, 0], **CLOSE)
    (scores,) = model.score(texts[1], "\n", ["-", "+"], tokenizer=twin.tokenizer)
    assert scores.tolist() == approx((1 - model.score(texts[1])[0]).tolist())


@pytest.mark.parametrize(
    ("prompts", "keywords", "named"),
    [
        (PROMPTS, {"num_beams": 2}, "one prompt"),
        (PROMPTS, {"max_length": 2}, "max_length=2"),
        (PROMPTS, {"max_new_tokens": 64, "stream": True}, "max_new_tokens=64"),
        (PROMPTS, {"prompt_type": "deepseek4"}, "deepseek4"),
        (PROMPTS, {"prompt_type": "glm4"}, "a tokenizer that has <.user.>"),
        ([[390]], {}, "390"),
        (None, {}, "input_ids"),
    ],
)
def test_a_bad_call_is_a_value_error(prompts, keywords, named, model):
    with pytest.raises(ValueError, match=named):
        model.generate(prompts, **keywords)


def test_score_needs_its_tokens(ending):
    with pytest.raises(ValueError, match="placeholder_token"):
        ending.score("a")


def test_score_takes_the_first_id_of_each_string(model, twin, caplog):
    marker, rewards = "ки", ["good step", "bad step"]
    marker_id, *reward_ids = (twin.encode(text)[0] for text in (marker, *rewards))
    assert min(len(twin.encode(text)) for text in (marker, *rewards)) > 1
    token_ids = [*IDS[0, :3].tolist(), marker_id, *IDS[0, 3:5].tolist(), marker_id]
    (scores,) = model.score(token_ids, marker, rewards)
    assert_close(scores, twin.table(token_ids)[[2, 5]][:, reward_ids].softmax(-1)[:, 0], **CLOSE)
    assert "only its first counts" in caplog.text
