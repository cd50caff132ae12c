import json
import shutil
import tarfile
from unittest import mock

import pytest
import torch
from omegaconf import OmegaConf, open_dict
from pytest import approx
from torch.utils.data import DataLoader

from megarun import OptionError
from megarun.compat import megatron_gpt_eval
from megarun.compat.megatron_gpt_eval import (
    MegatronGPTModel,
    MegatronServer,
    NLPDDPStrategy,
    NLPSaveRestoreConnector,
    Trainer,
    generate,
)
from support.fixtures import ALL_FIXTURES, Fixture
from support.s3 import mock_s3
from support.serving import PROMPT, QUESTION

pytestmark = pytest.mark.slow  # most of these load a model of their own

ARCHIVE, LIGHTNING = Fixture("nemo1-mcore-torchdist-o2"), Fixture("nemo1-lightning-tp2")
NEMO1 = [fixture for fixture in ALL_FIXTURES if fixture.name.startswith("nemo1")]
CKPT = "megatron_gpt--val_loss=3.21-step=100-last.ckpt"
PROMPTS = ["The river carries", "small boats, to the harbour", "A bridge"]
KEYS = ["sentences", "tokens", "logprob", "full_logprob", "token_ids", "offsets"]
SIX = {"max_length": 6, "min_length": 0}


@pytest.fixture
def twin(twin_of):
    return twin_of(ARCHIVE)


@pytest.fixture(scope="module")
def model():
    trainer = Trainer(strategy=NLPDDPStrategy(), accelerator="gpu", devices=1, precision=16)
    return MegatronGPTModel.restore_from(restore_path=str(ARCHIVE.path), trainer=trainer)


@pytest.fixture
def script(run_script):
    return lambda *args: run_script(megatron_gpt_eval, f"gpt_model_file={ARCHIVE.path}", *args)


def blocks(run):
    """The two values, read as a user's parser would."""
    assert run.status == 0, run.stderr
    before, whole, between, batches, after = run.stdout.split("*" * 27 + "\n")
    assert before == between == after == ""
    return [eval(text, {"tensor": list}) for text in (whole, batches)]


def continued(twin, prompt, count, bos=True, **options):
    token_ids = [twin.tokenizer.bos_token_id] * bos + twin.encode(prompt)
    return token_ids + twin.generate(token_ids, count, **options)


def padded(rows, filler):
    return [row + [filler] * (max(map(len, rows)) - len(row)) for row in rows]


def test_the_two_blocks(script, twin):
    flags = "inference.greedy=True", "inference.tokens_to_generate=6", "trainer.precision=bf16"
    whole, batches = blocks(script(f"prompts={json.dumps(PROMPTS)}", *flags))
    rows = [continued(twin, prompt, 6) for prompt in PROMPTS]
    assert list(whole) == KEYS
    assert whole["token_ids"] == padded(rows, twin.eos_id)
    assert whole["sentences"] == list(map(twin.decode, rows))
    expected = padded(list(map(twin.logprobs, rows)), 0)
    assert whole["logprob"] == [approx(row, abs=2e-4) for row in expected]
    assert whole["full_logprob"] is None
    assert [batch["token_ids"] for batch in batches] == [padded(rows[:2], twin.eos_id), rows[2:]]


def test_the_default_penalty_divides_and_both_blocks_are_one_sample(script, twin):
    def divide(token_ids, logits):
        if token_ids.shape[1] > len(twin.encode(PROMPTS[0])) + 1:
            logits[0, token_ids[0, 1:].unique()] /= 1.2
        return logits

    expected = continued(twin, PROMPTS[0], 30, logits_processor=[divide])
    assert expected != continued(twin, PROMPTS[0], 30)
    assert blocks(script(f"prompts=[{PROMPTS[0]}]", "inference.top_k=1"))[0]["token_ids"] == [
        expected
    ]
    whole, (batch,) = blocks(script())
    assert whole["sentences"] == batch["sentences"]


def test_log_prob_mode(script, twin):
    whole, _ = blocks(script(f"prompts={json.dumps(PROMPTS)}", "inference.compute_logprob=true"))
    assert list(whole) == ["sentences", "tokens", "token_ids", "logprob", "full_logprob", "offsets"]
    assert whole["sentences"] == PROMPTS
    assert whole["token_ids"] == list(map(twin.encode, PROMPTS))
    expected = [approx(twin.logprobs(row), abs=2e-4) for row in whole["token_ids"]]
    assert [row[:-1] for row in whole["logprob"]] == expected


def test_a_config_file_of_an_older_version(run_script, twin, tmp_path, monkeypatch):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "mine.yaml").write_text(
        f"root: {ARCHIVE.folder}\ngpt_model_file: ${{root}}/checkpoint.nemo\nprompts: [A bridge]\n"
        "trainer: {devices: 2, logger: False}\ninference: {greedy: True, add_BOS: False}\n"
    )
    (tmp_path / "more.jsonl").write_text(f'\ufeff"{PROMPTS[0]}"\r\n\r\n')
    monkeypatch.chdir(tmp_path)
    run = run_script(
        megatron_gpt_eval,
        *("--config-path", "conf", "+prompts_jsonl=more.jsonl", "--config-name=mine"),
        *(
            "++inference.tokens_to_generate=4",
            "~trainer.logger",
            "+trainer.enable_progress_bar=False",
        ),
    )
    rows = [continued(twin, prompt, 4, bos=False) for prompt in ("A bridge", PROMPTS[0])]
    assert blocks(run)[0]["token_ids"] == padded(rows, twin.eos_id)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["conf", "more.jsonl"]


def test_a_lightning_checkpoint(run_script, twin_of):
    run = run_script(
        megatron_gpt_eval,
        f"checkpoint_dir={LIGHTNING.path / 'checkpoints'}",
        f"checkpoint_name='{CKPT}'",
        f"hparams_file={LIGHTNING.path / 'hparams.yaml'}",
        *("tensor_model_parallel_size=2", "trainer.devices=2", "+megatron_amp_O2=True"),
        *("inference.greedy=True", "inference.tokens_to_generate=6", f"prompts=[{PROMPTS[0]}]"),
    )
    assert blocks(run)[0]["token_ids"] == [continued(twin_of(LIGHTNING), PROMPTS[0], 6)]
    assert "reduced tp=2" in run.stderr


def test_too_many_tokens_are_shortened_aloud(script, twin):
    run = script("prompts=[A bridge]", "inference.greedy=True", "inference.tokens_to_generate=99")
    assert len(blocks(run)[0]["token_ids"][0]) == 64
    assert "tokens_to_generate=99" in run.stderr


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("inference.gredy=True", "gredy"),
        ("+inference.beam_size=2", "beam_size"),
        ("inference.top_p=2", "top_p"),
        ("share=True", "share"),
        ("gpt_model_file=null", "checkpoint_dir"),
        ("prompts=hello", "must be a list"),
        ("prompts=[12]", "quotes"),
        ("prompts=[a", "'[a'"),
        ("--config-name=absent", "absent.yaml"),
    ],
)
def test_a_bad_command_exits_2(override, named, script):
    run = script(override)
    assert (run.status, run.stdout) == (2, "")
    assert named in run.stderr


@pytest.mark.parametrize("fixture", NEMO1, ids=lambda fixture: fixture.name)
def test_ids_give_what_nemo_computed(fixture):
    if fixture == LIGHTNING:
        path, hparams = (
            fixture.path / "checkpoints/mp_rank_00" / CKPT,
            fixture.path / "hparams.yaml",
        )
        model = MegatronGPTModel.load_from_checkpoint(path, hparams_file=hparams, trainer=Trainer())
    else:
        config = MegatronGPTModel.restore_from(fixture.path, return_config=True)
        model = MegatronGPTModel.restore_from(fixture.path, override_config_path=config)
    model.freeze()
    ids, expected, about = fixture.expected["input_ids"], fixture.expected, fixture.about
    reply = model.cuda().generate((ids, torch.tensor([8, 8])), {"max_length": 16, "min_length": 0})
    assert [row[8:] for row in reply["token_ids"]] == expected["greedy"].tolist()

    scores = model.generate((ids, torch.tensor([24, 10])), None, {"compute_logprob": True})
    tables = expected["logits"][..., : about["tokenizer"]["vocab_size"]].log_softmax(-1)
    for row, length in enumerate([24, 10]):
        table = tables[row, :length]
        torch.testing.assert_close(scores["full_logprob"][row], table, atol=1e-4, rtol=0)
        logprobs = [*table[range(length - 1), ids[row, 1:length]].tolist(), table[-1].max().item()]
        assert scores["logprob"][row].tolist() == approx(logprobs, abs=1e-4)
        assert len(scores["offsets"][row]) == len(scores["tokens"][row]) == length

    tokenizer, sample = model.tokenizer, about["tokenizer"]["samples"][0]
    assert tokenizer.text_to_ids(sample["text"]) == sample["ids"]
    assert tokenizer.ids_to_text([*sample["ids"], tokenizer.eos_id]) == sample["decoded"]
    assert model.cfg.hidden_size == 64


@pytest.mark.parametrize("fixture", [ARCHIVE, Fixture("nemo2-llama32-tp2")], ids=["1", "2"])
def test_an_edited_config_takes_effect(fixture, twin_of, tmp_path, caplog):
    connector, path = NLPSaveRestoreConnector(), fixture.path
    if path.is_file():
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path, filter="data")
        connector.model_extracted_dir = str(tmp_path)
    config = MegatronGPTModel.restore_from(
        path, return_config=True, save_restore_connector=connector
    )
    OmegaConf.set_struct(config, True)
    with open_dict(config):
        config.sequence_parallel, config.use_flash_attention = False, False
        config.layernorm_epsilon = 0.5
    model = MegatronGPTModel.restore_from(
        path, override_config_path=config, save_restore_connector=connector, map_location="cuda:0"
    )
    twin, token_ids = twin_of(fixture), model.tokenizer.text_to_ids(PROMPTS[0])
    edited = type(twin.model).from_pretrained(twin.folder, rms_norm_eps=0.5, dtype=torch.float32)
    expected = edited(torch.tensor([token_ids])).logits[0].log_softmax(-1)
    scores = model.generate(PROMPTS[:1], None, {"compute_logprob": True})
    torch.testing.assert_close(scores["full_logprob"][0], expected, atol=1e-4, rtol=0)
    assert model.cfg.layernorm_epsilon == 0.5


def test_predict_gives_a_reply_for_each_batch(model, twin):
    model.set_inference_config({"greedy": True, "add_BOS": True, "tokens_to_generate": 6})
    replies = Trainer().predict(model, DataLoader(PROMPTS, batch_size=2))
    texts = [twin.decode(continued(twin, prompt, 6)) for prompt in PROMPTS]
    assert [reply["sentences"] for reply in replies] == [texts[:2], texts[2:]]


def test_the_function_has_the_servers_defaults(model, twin):
    reply = generate(model, PROMPTS[:1], 6, True, greedy=True, compute_logprob=True)
    row = continued(twin, PROMPTS[0], 6, bos=False)
    assert (list(reply), reply["token_ids"]) == (KEYS, [row])
    torch.testing.assert_close(reply["full_logprob"][0], twin.table(row)[:-1], atol=1e-4, rtol=0)
    seeded = [generate(model, ["The"], 9, random_seed=seed) for seed in (5, 5, None, None)]
    first, again, *fresh = (reply["token_ids"] for reply in seeded)
    assert first == again
    assert fresh[0] != fresh[1]


def test_ends(tiny):
    model = MegatronGPTModel.restore_from(tiny.folder)
    (row,) = model.generate([QUESTION], SIX)["token_ids"]
    assert row == continued(tiny, QUESTION, 6)
    assert row[-1] == tiny.eos_id
    (row,) = model.generate([QUESTION], {"max_length": 3, "min_length": 3})["token_ids"]
    assert row == continued(tiny, QUESTION, 3, min_new_tokens=3)
    row = continued(tiny, PROMPT, 6)
    end = next(i for i in range(-5, -1) if tiny.decode(row[i : i + 1]).isascii())
    reply = model.generate([PROMPT], SIX, {"end_strings": [tiny.decode(row[end : end + 1])]})
    assert reply["token_ids"] == [row[: end + 1]]


def test_bad_calls(model):
    with pytest.raises(NotImplementedError, match="list of strings"):
        model.generate("one text", SIX)
    with pytest.raises(OptionError, match="num_beams"):
        model.generate(PROMPTS, SIX, {"num_beams": 2})
    with pytest.raises(OptionError, match="max_len"):
        model.generate(PROMPTS, {"max_len": 2})


def test_the_default_bos_needs_a_tokenizer_that_has_one(run_script, tiny, tmp_path):
    expected = [continued(tiny, PROMPTS[0], 6, bos=False)]
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob("*.json"):
        settings = json.loads(file.read_text()).items()
        file.write_text(
            json.dumps({k: v for k, v in settings if not k.startswith(("bos", "post"))})
        )
    model = MegatronGPTModel.restore_from(tmp_path)
    assert model.tokenizer.bos_id is None
    assert model.generate(PROMPTS[:1], SIX)["token_ids"] == expected
    with pytest.raises(OptionError, match="add_BOS"):
        model.generate(PROMPTS[:1], SIX, {"add_BOS": True})
    flags = f"prompts=[{PROMPTS[0]}]", "inference.greedy=True", "inference.tokens_to_generate=6"
    run = run_script(megatron_gpt_eval, f"gpt_model_file={tmp_path}", *flags)
    assert blocks(run)[0]["token_ids"] == expected


def test_scoring_turns_gives_a_sentence_for_each_row(tiny):
    turns = [{"role": ["user"] * 3, "content": PROMPTS}]
    scores = MegatronGPTModel.restore_from(tiny.folder).generate(
        turns, None, {"compute_logprob": True}
    )
    rows = [tiny.chat_ids([{"role": "user", "content": prompt}]) for prompt in PROMPTS]
    assert scores["sentences"] == list(map(tiny.decode, rows))


def test_the_servers_address_has_two_names(model):
    with mock.patch("megarun.server.app.Server") as server:
        MegatronServer(model).run("127.0.0.2", port=1)
        MegatronServer(model).run(host="127.0.0.3")
    settings = [call.args[1] for call in server.call_args_list]
    assert [(each.host, each.port) for each in settings] == [("127.0.0.2", 1), ("127.0.0.3", 5000)]


def test_saves_in_a_store(run_script, twin_of, monkeypatch):
    packed = Fixture("nemo1-gpt2b-tp2pp2").path
    with mock_s3(monkeypatch) as s3:
        url = s3.put(LIGHTNING.path, "s3://runs/a")
        run = run_script(
            megatron_gpt_eval,
            *(f"checkpoint_dir={url}/checkpoints", f"checkpoint_name='{CKPT}'"),
            f"hparams_file={LIGHTNING.path / 'hparams.yaml'}",
            *("inference.greedy=True", "inference.tokens_to_generate=6", f"prompts=[{PROMPTS[0]}]"),
        )
        s3.client.pipe_file("s3://runs/m.nemo", packed.read_bytes())
        config = MegatronGPTModel.restore_from("s3://runs/m.nemo", return_config=True)
    assert blocks(run)[0]["token_ids"] == [continued(twin_of(LIGHTNING), PROMPTS[0], 6)]
    assert config == MegatronGPTModel.restore_from(packed, return_config=True)
