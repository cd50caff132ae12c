"""Weights and adapters as trainers hand them over."""

import peft
import torch

import megarun
from megarun.checkpoint.megatron.saved_model import from_sharded
from megarun.checkpoint.storage.dist_checkpoint import read_distributed
from megarun.checkpoint.storage.files import DiskFolder
from support import twins

PROMPT = twins.token_ids().tolist()[:40]
SMALL = {"cache_tokens": 2048, "progress": False}


def trained(case, seed, dtype=torch.float32, **changes):
    """The model of `twins.build`, with every weight moved."""
    model, generator = twins.build(case, **changes), torch.Generator().manual_seed(seed)
    for tensor in {t.data_ptr(): t for t in model.state_dict().values()}.values():
        tensor += 0.05 * torch.randn(tensor.shape, generator=generator)
    return model.to(dtype)


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def answer(llm, **options):
    """A cached prompt, recorded steps and sampling, with every bit of the log-probs."""
    (result,) = llm.generate(PROMPT, max_tokens=4, seed=1, logprobs=2, ignore_eos=True, **options)
    return result.token_ids, result.logprobs


def fresh_answer(path, **settings):
    with megarun.load(path, **SMALL, **settings) as llm:
        return answer(llm)


def megatron_tensors(fixture):
    (save,) = fixture.path.glob("iter_*")
    tensors = from_sharded(read_distributed(DiskFolder(save))).tensors
    return {name: tensor.read() for name, tensor in tensors.items()}


def with_lora(model, seed=0, **settings):
    """PEFT starts half of each adapter at zero, which would hide mistakes."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    adapted, generator = peft.get_peft_model(model, config), torch.Generator().manual_seed(seed)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.1, generator=generator)
    return adapted.eval()
