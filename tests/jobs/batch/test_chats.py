"""Tool calls, reasoning, constraints and adapters in rows, and OpenAI's batch format."""

import json
import shutil

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from transformers import AutoTokenizer

from megarun.checkpoint.loader import open_checkpoint
from support.batches import read_jsonl, run_batch, write_jsonl
from support.commands import run_megarun
from support.fixtures import LLAMA3, Fixture

HERMES = (
    "{% if tools %}Tools: {{ tools | length }}{% endif %}{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
    "{% endfor %}{% endfor %}"
)
QUESTION = [{"role": "user", "content": "Why"}]
PARAMETERS = {
    "type": "object",
    "properties": {"a": {"const": 1}},
    "required": ["a"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]


@pytest.fixture
def batch(tmp_path):
    def batch(rows, *flags):
        source, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
        return run_batch(source, output, "--seed=1", *flags), read_jsonl(output)

    return batch


def request(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "m"} | body}


def test_a_row_with_tools_gets_its_calls(batch):
    rows = [
        {"messages": QUESTION, "tools": json.dumps(TOOLS), "tool_choice": choice}
        for choice in (json.dumps({"type": "function", "function": {"name": "f"}}), "none")
    ]
    _, (called, plain) = batch(rows, f"--chat-template={HERMES}", "--max-tokens=90")
    assert called["tool_calls"] == [{"name": "f", "arguments": {"a": 1}}]
    assert (plain["tool_calls"], plain["content"]) == ([], plain["text"])


def test_reasoning_is_split_out_unless_declined(batch):
    flags = ["--chat-template={{ messages[0].content }}<think>\n", "--max-tokens=4", "--chat"]
    rows = [{"prompt": "Why", "reasoning": "a reference"}]
    _, (whole,) = batch(rows, *flags, "--no-reasoning")
    assert list(whole) == ["prompt", "reasoning", "index", "text", "finish_reason"]
    _, (split,) = batch(rows, *flags, "--overwrite")
    assert (split["input_reasoning"], split["text"]) == ("a reference", whole["text"])
    assert (split["reasoning"].strip(), split["content"]) == (whole["text"].strip(), "")


def test_a_row_has_its_own_constraint_and_a_bad_one_fails_alone(batch):
    own = [{}, {"json_schema": {"const": 7}}, {"json_schema": {"type": "nothing"}}]
    _, rows = batch([{"prompt": "Why", "options": each} for each in own], "--one-of=yes")
    assert [row.get("text") for row in rows] == ["yes", "7", None]


def test_an_adapter_is_known_by_its_content(tmp_path):
    base, lora = Fixture("nemo2-llama32-tp2"), Fixture("nemo2-llama32-lora")
    ids = lora.expected["input_ids"][0].tolist()
    logits = lora.expected["logits"][0, :, : open_checkpoint(base.path).tokenizer.vocab_size]
    expected = logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
    rows = [{"prompt": ids, "options": {"adapter": "a"}}]
    source, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"

    def score(*flags):
        return run_batch(source, output, "--task=score", *flags, model=base.path)

    score(f"--adapter=a={lora.path}")
    assert read_jsonl(output)[0]["logprobs"][1:] == pytest.approx(expected, abs=2e-3)
    moved = shutil.copytree(lora.path, tmp_path / "moved")
    assert score(f"--adapter=a={moved}").status == 0
    assert "other settings: adapters was" in score().stderr
    flags = ["--ids", "--json", f"--adapter=a={moved}", "--adapter=a"]
    alone = json.loads(run_megarun("score", base.path, ids, *flags).stdout)
    assert alone["logprobs"] == read_jsonl(output)[0]["logprobs"]


def test_a_huge_row_is_refused_without_being_tokenised(batch, monkeypatch):
    from megarun.text.huggingface import HuggingFaceTokenizer

    encode, sizes = HuggingFaceTokenizer.encode, []

    def measured(self, text, *args, **keywords):
        sizes.append(len(text))
        return encode(self, text, *args, **keywords)

    monkeypatch.setattr(HuggingFaceTokenizer, "encode", measured)
    text = "The baker " * 300_000
    rows = [{"prompt": text}, {"messages": [{"role": "user", "content": text}]}]
    for task in ("generate", "score"):
        _, answers = batch(rows, f"--task={task}", f"--chat-template={HERMES}", "--overwrite")
        assert all("context" in answer["error"] for answer in answers)
    assert max(sizes) < 300_000


def test_openais_batch_format(batch, tmp_path):
    ids = LLAMA3.expected["input_ids"][0].tolist()[:8]
    rows = [
        request("a", "/v1/completions", prompt=[ids, ids], temperature=0),
        request("b", "/v1/chat/completions", messages=QUESTION, max_completion_tokens=2.0),
        request("c", "/v1/embeddings", input="Why"),
        request("d", "/v1/chat/completions", messages=QUESTION, tools=TOOLS, max_tokens=90),
    ]
    rows[3]["body"]["tool_choice"] = {"type": "function", "function": {"name": "f"}}
    flags = [f"--chat-template={HERMES}", "--max-tokens=4"]
    run, (text, chat, refused, called) = batch(rows, *flags)
    assert run.status == 1
    decode = AutoTokenizer.from_pretrained(LLAMA3.folder / "tokenizer").decode
    choices = Completion.model_validate(text["response"]["body"]).choices
    assert [choice.text for choice in choices] == [decode(LLAMA3.expected["greedy"][0][:4])] * 2
    assert ChatCompletion.model_validate(chat["response"]["body"]).usage.completion_tokens == 2
    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("b", None, 200)
    assert refused["response"]["status_code"] == 400
    assert "/v1/chat/completions" in refused["error"]["message"]
    assert called["response"]["body"]["choices"][0]["finish_reason"] == "tool_calls"

    output = tmp_path / "out.jsonl"
    whole = output.read_bytes()
    output.write_bytes(whole[: whole.index(b"\n") + 9])
    assert "1 of them from an earlier run" in batch(rows, *flags)[0].stderr
    assert output.read_bytes() == whole
    rows[0]["body"]["temperature"] = 1
    assert "another input" in batch(rows, *flags)[0].stderr
