"""Peak memory while loading a model, against the size of its weights, for each kind of storage.

    python benchmarks/load_memory.py [--layers 9]

Each figure is the peak resident memory of a fresh process that loads the model and generates one
token, less that of an idle process: one that has done the same with a model of under 1 MB.
Linux only. It needs about 2 GB of disk for each GB of weights.
"""

import argparse
import json
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed import checkpoint as distributed_checkpoint

MOST_RATIO = 1.2
LOAD = "megarun.load(sys.argv[1], device='cpu').generate([[1, 2]], max_tokens=1)"
EXPORT = "export_checkpoint(open_checkpoint(sys.argv[1]), Path(sys.argv[2]))"
PROGRAM = """
import logging, sys
from pathlib import Path
import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.jobs.export import export_checkpoint
logging.disable()
{}
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


@dataclass(frozen=True)
class Llama:
    """Random weights in bf16. Only their shapes matter here."""

    layers: int
    hidden: int = 2048
    mlp: int = 5632
    vocabulary: int = 32000
    heads: int = 16
    groups: int = 4

    @property
    def key_rows(self) -> int:
        return self.hidden // self.heads * self.groups

    @property
    def num_bytes(self) -> int:
        layer = 2 * self.hidden + 2 * self.key_rows + 3 * self.mlp + 2
        return 2 * self.hidden * (self.layers * layer + 2 * self.vocabulary + 1)

    def megatron_weights(self, *, stacked: bool) -> dict[str, Tensor]:
        hidden = self.hidden
        shapes = {
            "self_attention.linear_qkv.layer_norm_weight": (hidden,),
            "self_attention.linear_qkv.weight": (hidden + 2 * self.key_rows, hidden),
            "self_attention.linear_proj.weight": (hidden, hidden),
            "mlp.linear_fc1.layer_norm_weight": (hidden,),
            "mlp.linear_fc1.weight": (2 * self.mlp, hidden),
            "mlp.linear_fc2.weight": (hidden, self.mlp),
        }
        weights = {
            "embedding.word_embeddings.weight": noise(self.vocabulary, hidden),
            "decoder.final_layernorm.weight": noise(hidden),
            "output_layer.weight": noise(self.vocabulary, hidden),
        }
        for name, shape in shapes.items():
            if stacked:
                weights[f"decoder.layers.{name}"] = noise(self.layers, *shape)
            else:
                weights |= {f"decoder.layers.{i}.{name}": noise(*shape) for i in range(self.layers)}
        return weights

    def sizes(self) -> dict[str, object]:
        """Under the names that Megatron and NeMo share."""
        return {
            "num_layers": self.layers,
            "hidden_size": self.hidden,
            "ffn_hidden_size": self.mlp,
            "num_attention_heads": self.heads,
            "num_query_groups": self.groups,
            "max_position_embeddings": 4096,
            "position_embedding_type": "rope",
        }

    def args(self) -> argparse.Namespace:
        return argparse.Namespace(
            **self.sizes(),
            group_query_attention=True,
            normalization="RMSNorm",
            swiglu=True,
            add_bias_linear=False,
            untie_embeddings_and_output_weights=True,
        )


def noise(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.02, 0.02)


def write_safetensors(model: Llama, folder: Path) -> Path:
    hidden = model.hidden
    shapes = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (hidden, hidden)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (model.key_rows, hidden)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (model.mlp, hidden)),
        "mlp.down_proj": (hidden, model.mlp),
    }
    modules = {
        **dict.fromkeys(("model.embed_tokens", "lm_head"), (model.vocabulary, hidden)),
        **{f"model.layers.{i}.{n}": s for i in range(model.layers) for n, s in shapes.items()},
        "model.norm": (hidden,),
    }
    weights = {f"{name}.weight": noise(*shape) for name, shape in modules.items()}
    save_file(weights, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": model.vocabulary,
        "num_hidden_layers": model.layers,
        "hidden_size": hidden,
        "intermediate_size": model.mlp,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.groups,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_common(model: Llama, folder: Path, backend: str) -> Path:
    torch.save({"args": model.args(), "checkpoint_version": 3.0}, folder / "common.pt")
    metadata = {"sharded_backend": backend, "sharded_backend_version": 1}
    (folder / "metadata.json").write_text(json.dumps(metadata))
    return folder


def write_torch_dist(model: Llama, folder: Path) -> Path:
    weights = model.megatron_weights(stacked=True)
    distributed_checkpoint.save(weights, checkpoint_id=folder, no_dist=True)
    return write_common(model, folder, "torch_dist")


def write_zarr(model: Llama, folder: Path) -> Path:
    for name, tensor in model.megatron_weights(stacked=True).items():
        chunks = tensor.split(1) if name.startswith("decoder.layers") else [tensor]
        header = {"shape": tensor.shape, "chunks": chunks[0].shape, "dtype": "bfloat16"}
        header |= {"order": "C", "compressor": None, "filters": None, "zarr_format": 2}
        (folder / name).mkdir()
        (folder / name / ".zarray").write_text(json.dumps(header))
        for index, chunk in enumerate(chunks):
            file = folder / name / (str(index) + ".0" * (tensor.ndim - 1))
            chunk.view(torch.int16).numpy().tofile(file)
    return write_common(model, folder, "zarr")


def write_per_rank(model: Llama, folder: Path) -> Path:
    (folder / "mp_rank_00").mkdir()
    weights = model.megatron_weights(stacked=False)
    state = {"args": model.args(), "checkpoint_version": 3.0, "model": weights}
    torch.save(state, folder / "mp_rank_00" / "model_optim_rng.pt")
    return folder


def write_nemo(model: Llama, folder: Path, *, gzipped: bool) -> Path:
    config = model.sizes() | {
        "mcore_gpt": True,
        "normalization": "rmsnorm",
        "activation": "fast-swiglu",
        "bias": False,
        "share_embeddings_and_output_weights": False,
    }
    (folder / "model_config.yaml").write_text(json.dumps(config))
    weights = {f"model.{name}": t for name, t in model.megatron_weights(stacked=False).items()}
    torch.save(weights, folder / "model_weights.ckpt")
    path = folder / "model.nemo"
    with tarfile.open(path, "w:gz", compresslevel=1) if gzipped else tarfile.open(path, "w") as tar:
        for name in ("model_config.yaml", "model_weights.ckpt"):
            tar.add(folder / name, name)
            (folder / name).unlink()
    return path


WRITERS: dict[str, Callable[[Llama, Path], Path]] = {
    "safetensors": write_safetensors,
    "torch_dist": write_torch_dist,
    "zarr": write_zarr,
    "per-rank": write_per_rank,
    "tar": partial(write_nemo, gzipped=False),
    "gzipped tar": partial(write_nemo, gzipped=True),
}


def peak_bytes(model: Llama, write: Callable[[Llama, Path], Path], *jobs: str) -> list[int]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as out:
        path = write(model, Path(folder))
        commands = ([sys.executable, "-c", PROGRAM.format(job), path, out] for job in jobs)
        return [1024 * int(subprocess.check_output(command)) for command in commands]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=9, help="9 make about 1 GB")
    model = Llama(parser.parse_args().layers)
    # Twice, because the first run may compile the kernels.
    tiny = Llama(layers=1, hidden=128, mlp=128, vocabulary=128)
    _, idle, idle_export = peak_bytes(tiny, write_safetensors, LOAD, LOAD, EXPORT)
    print(f"Weights: {model.num_bytes / 1e6:.0f} MB. Idle process: {idle / 1e6:.0f} MB.\n")
    print("| Storage | Loading, MB | Ratio to the weights | Exporting, MB |\n|---|---|---|---|")
    ratios = []
    for name, write in WRITERS.items():
        load, export = peak_bytes(model, write, LOAD, EXPORT)
        ratios.append((load - idle) / model.num_bytes)
        row = f"{(load - idle) / 1e6:.0f} | {ratios[-1]:.2f} | {(export - idle_export) / 1e6:.0f}"
        print(f"| {name} | {row} |", flush=True)
    sys.exit(max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    main()
