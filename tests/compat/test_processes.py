"""The commands in processes of their own, plainly and under torchrun."""

import json
import re
import sys
from contextlib import contextmanager

import pytest
import tritonclient.http

from support.fixtures import Fixture
from support.processes import finish, free_port, running
from support.serving import Client, triton_inputs

pytestmark = pytest.mark.slow

NEMO1, NEMO2 = Fixture("nemo1-mcore-torchdist-o2"), Fixture("nemo2-llama32-tp2")
PROMPT = "The river carries"
# As NeMo's launcher is written: every rank loads, and then rank 0 goes on alone.
DEPLOYING = f"""
import json, sys, numpy, torch
from megarun.compat.pai_predict import generate_and_post_process
from megarun.compat.triton_deploy import MegatronLLMDeploy

model = MegatronLLMDeploy.get_deployable({str(NEMO2.path)!r}, 2, tensor_model_parallel_size=2)
rank = torch.distributed.get_rank()
asked = dict(prompts=[{PROMPT!r}], tokens_to_generate=6, top_k_sampling=1, repetition_penalty=1)
found = [generate_and_post_process(model.llm, **asked if rank == 0 else {{}})[0][0]]
if rank == 0:
    request = dict(prompts=numpy.array([[{PROMPT.encode()!r}]]), max_length=numpy.array([[6]]))
    found.append(model.triton_infer_fn([request])[0]["sentences"][0, 0].decode())
    torch.distributed.broadcast(torch.tensor([1]), src=0)
else:
    model.generate_other_ranks()
torch.distributed.barrier()
with open(f"{{sys.argv[1]}}/{{rank}}.json", "w") as file:
    json.dump(found, file)
"""


def torchrun(*command):
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    master = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    with running(*launcher, *master, *command) as process:
        status, stdout, stderr = finish(process)
    assert status == 0, stderr
    return stdout, stderr


@contextmanager
def serving(module, *args):
    """Its log up to the line that gives its addresses. It must end cleanly on SIGTERM."""
    with running(sys.executable, "-m", f"megarun.compat.{module}", *args) as process:
        log = ""
        while "Serving" not in log:
            assert (line := process.stderr.readline()), log
            log += line
        yield log
        process.terminate()
        assert finish(process)[0] == 0


def test_only_rank_0_prints(twin_of):
    flags = "--prompts", PROMPT, "--top_k=1", "--num_tokens_to_generate=6", "--tp=2", "--devices=2"
    stdout, stderr = torchrun(
        "-m", "megarun.compat.nemo_generate", "--model_path", NEMO2.path, *flags
    )
    assert stdout == f"{PROMPT}\n{'*' * 50}\n{twin_of(NEMO2).text(PROMPT, 6)}\n\n\n\n"
    assert "reduced" not in stderr


def test_the_other_ranks_follow_rank_0(twin_of, tmp_path):
    (script := tmp_path / "deploy.py").write_text(DEPLOYING)
    torchrun(script, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    text = twin_of(NEMO2).text(PROMPT, 6)
    assert (first, second) == ([PROMPT + text, text], [PROMPT + text])


def test_the_nemo_1_server_and_its_page(twin_of):
    keys = "server=True", "web_server=True", "port=0", "web_port=0", "chat=True"
    keys += "chatbot_config.value=True", "chatbot_config.user=Ada"
    with serving("megatron_gpt_eval", f"gpt_model_file={NEMO1.path}", *keys) as log:
        api, page = map(Client, re.findall(r"http://127.0.0.1:\d+", log))
        with api, page:
            reply = api.ask("/generate", sentences=[PROMPT], tokens_to_generate=6, greedy=True)
            assert reply["sentences"] == [PROMPT + twin_of(NEMO1).text(PROMPT, 6)]
            assert page.get("/", auth=("test", "test2")).status_code == 401
            page.auth = "test", re.search(r"password (\S+)", log)[1]
            assert "<html" in page.get("/").text
            defaults = page.get("/info").json()["page"]
    assert (defaults["chat"], defaults["user"], len(defaults["attributes"])) == (True, "Ada", 8)


def test_the_triton_launcher(twin_of):
    flags = "-tmn", "llama", "-tmv", 2, "-trp", 0, "-tha", "127.0.0.1", "--grpc_port", 0
    flags += "-ng", 2, "-nn", 1, "-tps", 2, "-pps", 1, "-cps", 1, "-emps", 1, "-mbs", 1
    with serving("triton_deploy", "-nc", NEMO2.path, *flags, "-dm", "-fd", "-lc") as log:
        address = re.search(r"http://(\S+) and grpc://", log)[1]
        with tritonclient.http.InferenceServerClient(address) as client:
            inputs = triton_inputs(tritonclient.http, prompts=[PROMPT] * 2, max_length=[6, 3])
            sentences = client.infer("llama", inputs, "2").as_numpy("sentences")
    assert [row[0].decode() for row in sentences] == [
        twin_of(NEMO2).text(PROMPT, n) for n in (6, 3)
    ]
    assert "reduced tp=2 to one process" in log
