"""The routes for scores, step rewards and the tokenizer, and lm-eval on top of them."""

import pytest
from pytest import approx

from support.serving import PROMPT, TEMPLATE

DOCS = [
    {"question": "The baker counts", "choices": ["12 boats", "the café", "yellow"], "answer": 0},
    {"question": "Why?", "choices": ["boats", "at the baker"], "answer": 1},
]


def test_score(client, reference):
    context, prompts = [5, 6], [[7, 8, 9], [10]]
    scores = client.ask("/v1/score", prompt=prompts, context=context, top_logprobs=2)["scores"]
    for prompt, score in zip(prompts, scores, strict=True):
        assert score["logprobs"] == approx(reference.logprobs(context + prompt)[1:], abs=1e-4)
        assert [len(top) for top in score["top_logprobs"]] == [2] * len(prompt)
    (score,) = client.ask("/v1/score", prompt="a")["scores"]
    assert (score["logprobs"], score["perplexity"]) == ([None], None)


def test_step_rewards(client, reference):
    ids, marker, good, bad = [5, 6, 9, 7, 9], 9, 20, 21
    reply = client.ask("/v1/step_rewards", prompt=ids, marker=marker, reward_tokens=[good, bad])
    expected = reference.table(ids)[[1, 3]][:, [good, bad]].softmax(-1)[:, 0].tolist()
    assert reply["rewards"] == [approx(expected, abs=1e-5)]


def test_tokenizer_routes(client, reference):
    info = client.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == (reference.tokenizer.eos_token, TEMPLATE)
    assert client.ask("/tokenize", prompt=info["eos_token"])["tokens"] == [reference.eos_id]
    ids = client.ask("/tokenize", prompt=PROMPT, add_special_tokens=False)["tokens"]
    assert ids == reference.encode(PROMPT)
    assert client.ask("/detokenize", tokens=ids) == {"prompt": PROMPT}


@pytest.mark.slow
def test_lm_eval_scores_are_those_of_offline_scoring(server, llm, reference, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import datasets
    import lm_eval
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    def task(name, **config):
        data = {"test": datasets.Dataset.from_list(DOCS)}
        shared = {"custom_dataset": lambda **_: data, "test_split": "test", "num_fewshot": 0}
        return ConfigurableTask(config={"task": name, "doc_to_text": "question"} | shared | config)

    tasks = {
        "choose": task(
            "choose", output_type="multiple_choice", doc_to_choice="choices", doc_to_target="answer"
        ),
        "write": task(
            "write",
            output_type="generate_until",
            doc_to_target="question",
            generation_kwargs={"until": ["never"], "max_gen_toks": 6, "do_sample": False},
        ),
    }
    model = LocalCompletionsAPI(
        base_url=f"{server.url}/v1/completions", model="m", batch_size=3, max_retries=1
    )
    samples = lm_eval.evaluate(model, tasks, bootstrap_iters=0)["samples"]

    assert len(samples["choose"]) == len(samples["write"]) == len(DOCS)
    for sample in samples["choose"]:
        question, choices = sample["doc"]["question"], [f" {c}" for c in sample["doc"]["choices"]]
        measured = [total for total, _ in sample["filtered_resps"]]
        offline = [score.log_likelihood for score in llm.score(choices, context=question)]
        assert measured == approx(offline, rel=1e-12)
        skip = len(reference.encode(question)) - 1
        totals = [sum(reference.logprobs(reference.encode(question + c))[skip:]) for c in choices]
        assert measured == approx(totals, abs=1e-3)
    for sample in samples["write"]:
        assert sample["filtered_resps"] == [reference.text(sample["doc"]["question"], 6)]
