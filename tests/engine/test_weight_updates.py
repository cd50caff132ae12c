"""After an update, a model has the bits of a fresh load."""

import gc
import shutil
import threading
import weakref
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch

import megarun
from megarun import CheckpointError, EngineError, OptionError
from megarun.engine import commands
from megarun.loader import load_isolated
from megarun.tensors import in_memory
from support import backends, twins
from support.fixtures import DEEPSEEK, GPT3, LLAMA3, QWEN2, QWEN3, Fixture
from support.models import ARCHITECTURES, random_checkpoint, run_on
from support.trainers import PROMPT, SMALL, answer, fresh_answer, megatron_tensors, saved, trained

OWN_ANSWER = {"max_tokens": 4, "seed": 1, "logprobs": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Three of one model, each as (state dict, folder, a fresh load's answer)."""
    models = [trained("llama-3", seed) for seed in range(3)]
    folders = [saved(model, tmp_path_factory.mktemp("version")) for model in models]
    return [(m.state_dict(), f, fresh_answer(f)) for m, f in zip(models, folders, strict=True)]


@pytest.fixture
def llm(versions):
    with megarun.load(versions[0][1], **SMALL) as llm:
        assert answer(llm) == versions[0][2]
        yield llm


def through_one_buffer(tensors):
    """As a trainer that gathers each tensor in turn, in no useful order."""
    buffer = torch.empty(max(t.numel() * t.itemsize for t in tensors.values()), dtype=torch.uint8)
    names = list(tensors)
    for index in torch.randperm(len(names)).tolist():
        tensor = tensors[names[index]]
        view = buffer[: tensor.numel() * tensor.itemsize].view(tensor.dtype).view(tensor.shape)
        yield names[index], view.copy_(tensor)


def spoil(llm, config):
    """Gives every weight another value, whatever the model's names."""
    rows = config.all_weights()
    weights = {row.name: in_memory(torch.randn(row.shape).bfloat16()) for row in rows}
    llm.driver.control(commands.BeginUpdate(salt=b"spoilt"))
    llm.driver.control(commands.TakeTensors(commands.Tensors(weights)))


@pytest.mark.parametrize("case", ["gpt2", "gemma2", "qwen3", "qwen2_moe", "deepseek_v3"])
def test_every_source_gives_a_fresh_loads_bits(case, tmp_path, monkeypatch):
    monkeypatch.setattr("megarun.weight_updates._BATCH_BYTES", 1)
    old, new = (trained(case, seed, torch.bfloat16) for seed in (1, 2))
    folders = saved(old, tmp_path / "old"), saved(new, tmp_path / "new")
    before, after = map(fresh_answer, folders)
    assert before != after
    with megarun.load(folders[0], **SMALL) as llm:
        assert answer(llm) == before
        llm.update(folders[1])
        assert (answer(llm), llm.version) == (after, "new")
        llm.update(old.state_dict(), version="again")
        assert (answer(llm), llm.generate(PROMPT)[0].version) == (before, "again")
        llm.update(through_one_buffer(new.state_dict()))
        assert (answer(llm), llm.version) == (after, "update_3")


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("backend", ["cpu", *backends.ON_GPU])
def test_every_kind_of_layer_is_refilled_where_it_lies(name, backend):
    checkpoint = random_checkpoint(ARCHITECTURES[name])
    with run_on(backends.make_ops(backend), checkpoint) as llm:
        runner = llm.driver.engine.executor
        if backend != "cpu":
            runner.forget_graphs = lambda: pytest.fail("the graphs must stay valid")
        linears = runner.model.linears
        expected, addresses = answer(llm), [each.packed.weight.data_ptr() for each in linears]
        spoil(llm, checkpoint.config)
        assert answer(llm) != expected
        llm.driver.control(commands.PrepareSave(None, commands.Opened(checkpoint)))
        llm.driver.control(commands.ReadSave(salt=b"restored"))
        assert [each.packed.weight.data_ptr() for each in linears] == addresses
        assert answer(llm) == expected


@pytest.mark.parametrize(
    "settings",
    [
        *({"dtype": dtype} for dtype in ("float16", "bfloat16")),
        *({"fp8": recipe} for recipe in ("rowwise", "tensorwise", "mxfp8")),
        *({"quantize": bits} for bits in ("int8", "int4")),
    ],
    ids=str,
)
def test_every_precision(settings, versions):
    with megarun.load(versions[0][1], **SMALL, **settings) as llm:
        answer(llm)
        llm.update(iter(versions[1][0].items()))
        assert answer(llm) == fresh_answer(versions[1][1], **settings)


def test_weights_of_another_type_are_kept_as_a_load_would_keep_them(llm, versions, tmp_path):
    narrow = trained("llama-3", 5, torch.bfloat16)
    llm.update(narrow.state_dict())
    assert answer(llm) == fresh_answer(saved(narrow, tmp_path))
    llm.update(versions[1][1])
    assert answer(llm) == versions[1][2]


@pytest.mark.parametrize("fixture", [LLAMA3, GPT3, QWEN3, DEEPSEEK], ids=lambda each: each.name)
def test_megatrons_own_saves_and_names(fixture):
    with megarun.load(fixture.path, **SMALL) as llm:
        expected = answer(llm)
        tensors = {f"module.module.{name}": t for name, t in megatron_tensors(fixture).items()}
        for source in (fixture.path, {**tensors, "decoder.final_layernorm._extra_state": None}):
            spoil(llm, llm.checkpoint.config)
            llm.update(source)
            assert answer(llm) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek-mtp-dist-pp2", "qwen3next-mtp-torch-tp2"])
def test_recurrent_layers_and_predictors(name):
    fixture = Fixture(f"modern/megatron-{name}")
    with megarun.load(fixture.path, **SMALL) as llm:
        model = llm.driver.engine.executor.model

        def packed():
            return [each.packed.weight.clone() for each in model.linears]

        expected, loaded = answer(llm), packed()
        assert len(model.mtp_layers) == len(llm.checkpoint.config.mtp_layers)
        spoil(llm, llm.checkpoint.config)
        assert not any(map(torch.equal, packed(), loaded))
        llm.update(fixture.path)
        assert all(map(torch.equal, packed(), loaded))
        assert answer(llm) == expected


def test_either_trainers_weights_go_into_a_model_from_the_other():
    bridge = Fixture("bridge-qwen3-v08")
    theirs = twins.load_in_transformers(bridge.folder / "hf").bfloat16().state_dict()
    for path, sources in (
        (bridge.path, [bridge.folder / "hf", theirs]),
        (bridge.folder / "hf", [bridge.path, megatron_tensors(bridge)]),
    ):
        with megarun.load(path, **SMALL) as llm:
            expected = answer(llm)
            for source in sources:
                spoil(llm, llm.checkpoint.config)
                llm.update(source)
                assert answer(llm) == expected


@pytest.mark.slow
def test_ranks_in_other_processes(versions):
    layout = {"tp": 2, "speculate": "off"}
    with megarun.load(versions[0][1], **SMALL, **layout) as llm:
        expected = answer(llm)
        llm.update(through_one_buffer(versions[1][0]))
        assert answer(llm)[1] == pytest.approx(versions[1][2][1], abs=1e-4)
        llm.sleep(weights=True)
        llm.update(versions[0][1])
        llm.wake()
        assert answer(llm) == expected


def changed(state, **changes):
    names = {"norm": "model.norm.weight", "output": "lm_head.weight", "extra": "model.extra.weight"}
    state = state | {names[key]: value for key, value in changes.items()}
    return {name: value for name, value in state.items() if value is not None}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (partial(changed, norm=None), CheckpointError, r"lack model\.norm\.weight"),
        (partial(changed, norm=torch.ones(3)), CheckpointError, r"norm\.weight has shape \[3\]"),
        (partial(changed, norm=torch.ones(32, dtype=torch.int8)), CheckpointError, "int8"),
        (partial(changed, norm=torch.ones(32, device="meta")), OptionError, "gather"),
        (partial(changed, norm=[1.0] * 32), OptionError, "not a tensor"),
        (partial(changed, extra=torch.ones(3)), CheckpointError, r"model\.extra\.weight"),
        (partial(changed, output=torch.ones(96, 32)), CheckpointError, "tied"),
        (lambda state: [*state.items()] * 2, CheckpointError, "already"),
        (lambda state: list(state.values()), OptionError, "pair"),
        (lambda state: iter([]), CheckpointError, "none of"),
        (lambda state: 3, OptionError, "not a int"),
        (lambda state: "no/such-model", CheckpointError, "does not exist"),
        (lambda state: QWEN2.path, CheckpointError, "another kind of model"),
    ],
)
def test_a_refusal_changes_nothing(make, error, message, llm, versions):
    version = llm.version
    with pytest.raises(error, match=message):
        llm.update(make(versions[1][0]))
    assert (answer(llm), llm.version) == (versions[0][2], version)


@pytest.mark.parametrize("change", [{"vocab_size": 128}, {"rms_norm_eps": 1e-2}], ids=str)
def test_a_save_with_other_settings_is_refused(change, llm, tmp_path):
    with pytest.raises(CheckpointError, match=r"differs in (vocab_size|norm_epsilon)"):
        llm.update(saved(trained("llama-3", 1, **change), tmp_path))


def test_a_short_file_is_refused_beforehand(llm, versions, tmp_path):
    file = shutil.copytree(versions[1][1], tmp_path / "copy") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(CheckpointError, match="cut short"):
        llm.update(file.parent)
    assert answer(llm) == versions[0][2]


@pytest.mark.parametrize("error", [ConnectionError, KeyboardInterrupt, None])
def test_after_a_broken_stream_nothing_is_answered_until_an_update(error, llm, versions):
    def stream():
        yield from list(versions[1][0].items())[:12]
        if error:
            raise error

    with pytest.raises(error or CheckpointError):
        llm.update(stream())
    llm.sleep()
    llm.wake()
    with pytest.raises(EngineError, match="broke off"):
        answer(llm)
    llm.update(versions[2][0])
    assert answer(llm) == versions[2][2]


def test_a_stream_is_not_held_whole(llm, versions, monkeypatch):
    monkeypatch.setattr("megarun.weight_updates._BATCH_BYTES", 1)
    matrices, held = [], []

    def noting(values):
        matrices.extend([weakref.ref(values)] if values.ndim == 2 else [])
        held.append(sum(each() is not None for each in matrices))
        return in_memory(values)

    monkeypatch.setattr("megarun.weight_updates.in_memory", noting)
    llm.update(iter(versions[1][0].items()))
    assert len(matrices) == 23
    assert max(held) <= 4  # queries, keys and values, and the one before


def test_an_answer_that_has_begun_ends_on_its_own_version(llm, versions):
    stream = llm.stream(PROMPT, **OWN_ANSWER)
    deltas = [next(stream)]
    llm.update(versions[1][0])
    deltas += stream
    assert [value for delta in deltas for value in delta.logprobs] == versions[0][2][1]


def test_the_windows_of_one_score_have_one_version(versions):
    with megarun.load(versions[0][1], **SMALL, max_length=8, max_batch_size=1) as llm:
        expected, submit = llm.score(PROMPT, stride=1)[0].logprobs, llm.driver.submit
        updater = threading.Thread(target=llm.update, args=[versions[1][1]])

        def submit_and_start_updating(task):
            submit(task)
            if not updater.ident:
                updater.start()
                updater.join(0.5)  # its chance to get in between

        llm.driver.submit = submit_and_start_updating
        assert llm.score(PROMPT, stride=1)[0].logprobs == expected
        updater.join()
        assert llm.score(PROMPT, stride=1)[0].logprobs != expected


@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize("backend", ["cpu", *backends.ON_GPU])
def test_sleep_and_wake(weights, backend):
    with run_on(backends.make_ops(backend), random_checkpoint()) as llm:
        expected = answer(llm)
        llm.wake()
        llm.sleep()
        llm.sleep(weights=weights)
        with pytest.raises(EngineError, match="asleep"):
            answer(llm)
        llm.wake()
        assert answer(llm) == expected


@pytest.mark.slow
def test_sleep_gives_the_weights_memory_back():
    config = replace(ARCHITECTURES["llama"], vocab_size=200_000)
    with run_on(backends.make_ops("cpu"), random_checkpoint(config)) as llm:
        before = psutil.Process().memory_info().rss
        llm.sleep(weights=True)
        table_bytes = 200_000 * 48 * 12 // 8  # bfloat16 is packed in 12 bits
        assert before - psutil.Process().memory_info().rss > 0.9 * 2 * table_bytes


@pytest.mark.slow
def test_200_updates_under_load(llm, versions):
    llm.update(versions[0][0], version="0")
    results, is_over, answered = [], threading.Event(), threading.Event()

    def ask():
        while not is_over.is_set():
            for each in llm.generate([PROMPT] * 2, **OWN_ANSWER):
                results.append((int(each.version), (each.token_ids, each.logprobs)))
            answered.set()

    def usage():
        with llm.driver.exclusive():
            llm.driver.engine.executor.forget_graphs()  # how many there are depends on timing
            gc.collect()
            count = sum(type(each) is torch.Tensor for each in gc.get_objects())
            return count, psutil.Process().num_fds(), psutil.Process().memory_info().rss

    threads = [threading.Thread(target=ask) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for number in range(1, 201):
            state, folder, _ = versions[number % 3]
            llm.update(folder if number % 2 else iter(state.items()), version=str(number))
            answered.clear()
            assert answered.wait(timeout=60)
            if number == 50:
                early = usage()
        late = usage()
    finally:
        is_over.set()
        for thread in threads:
            thread.join()
    assert len({number for number, _ in results}) > 50
    assert all(given == versions[number % 3][2] for number, given in results)
    assert late[0] - early[0] < 150  # under one for each update; steps of new sizes add a few
    assert late[1] <= early[1]
    assert late[2] - early[2] < 8e6
    assert llm.stats.num_used_blocks == 0


@pytest.mark.slow
def test_a_path_under_the_home_folder_reaches_a_rank(tmp_path, monkeypatch):
    old, new = (saved(trained("llama-3", seed), tmp_path / str(seed)) for seed in range(2))
    with megarun.load(new, **SMALL) as llm:
        expected = answer(llm)
    with load_isolated(old, **SMALL) as llm:
        monkeypatch.setenv("HOME", str(tmp_path))
        llm.update("~/1")
        assert answer(llm) == expected
