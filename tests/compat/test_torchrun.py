import json
import sys

import pytest

from support.fixtures import Fixture
from support.processes import finish, free_port, running

pytestmark = pytest.mark.slow

NEMO2 = Fixture("nemo2-llama32-tp2")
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
