"""Generate from a checkpoint, in place of NeMo 2's scripts/llm/generate.py and api.generate."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megarun.checkpoint.loader import PathLike
from megarun.cli.terminal import run_program, write
from megarun.compat.lightning import (
    MegatronMixedPrecision,
    MegatronStrategy,
    Trainer,
    fp8_recipe_of,
    hardware_of,
)
from megarun.compat.nemo2 import (
    CommonInferenceParams,
    InferenceRequest,
    SamplingParams,
    Status,
    run_requests,
    to_options,
)
from megarun.compat.shared import (
    MEGATRON_SEED,
    is_rank_0,
    load_on,
    new_parser,
    preview,
    seed_stream,
)
from megarun.errors import OptionError, PromptError
from megarun.jobs.batch.readers import read_rows
from megarun.jobs.batch.record import writing
from megarun.model.weights import are_trained

__all__ = [
    "CommonInferenceParams",
    "InferenceRequest",
    "MegatronMixedPrecision",
    "MegatronStrategy",
    "SamplingParams",
    "Status",
    "Trainer",
    "generate",
]

_SAMPLE_PROMPTS = (
    "The sun rises in the",
    "Once upon a time,",
    "Water boils at",
    "Q: What is 2 + 2? A:",
    "To bake bread, first",
    "The longest river is",
    "A good story needs",
    "def add(a, b):",
)


def generate(
    path: PathLike,
    trainer: Any,
    prompts: Sequence[str] | None = None,
    encoder_prompts: Sequence[str] | None = None,
    input_dataset: Any = None,
    params_dtype: torch.dtype = torch.bfloat16,
    add_BOS: bool = False,
    max_batch_size: int = 4,
    random_seed: int | None = None,
    inference_batch_times_seqlen_threshold: int = 1000,
    inference_params: SamplingParams | None = None,
    text_only: bool = False,
    output_path: PathLike | None = None,
    enable_flash_decode: bool = True,
) -> list[str] | list[InferenceRequest]:
    """Loads the model, continues each prompt, and frees the model. Every rank gets the results."""
    if encoder_prompts is not None:
        raise OptionError("encoder_prompts is for T5 models, which megarun does not run")
    if input_dataset is not None:
        rows = _read_dataset(Path(getattr(input_dataset, "test_path", input_dataset)))
        prompts = [row["input"] for row in rows]
    elif prompts is not None:
        rows = [{"input": prompt} for prompt in prompts]
    else:
        raise PromptError("give either prompts or input_dataset")
    params = inference_params or SamplingParams(top_k=1, num_tokens_to_generate=512)
    to_options(params)  # refuses a bad value before the wait for the model
    output = Path(output_path) if output_path is not None and is_rank_0() else None
    if output:
        with writing(output):
            output.open("a").close()

    hardware = replace(hardware_of(trainer), dtype=params_dtype)
    fp8 = fp8_recipe_of(trainer)
    if fp8 == "delayed" and not are_trained(preview(path).fp8_scales()):
        fp8 = "tensorwise"  # Transformer Engine then takes its scales from the inputs too
    with load_on(hardware, path, fp8=fp8, max_batch_size=max_batch_size) as llm:
        seeds, fits_context = seed_stream(random_seed), inference_params is None
        requests = run_requests(
            llm, prompts, params, seeds, add_bos=add_BOS, fits_context=fits_context
        )
    texts = [request.generated_text for request in requests]
    if output:
        with writing(output), output.open("w", encoding="utf-8") as file:
            for row, text in zip(rows, texts, strict=True):
                print(json.dumps(row | {"prediction": text}), file=file)
    return texts if text_only else requests


def _read_dataset(path: Path) -> list[dict[str, Any]]:
    rows = []
    for position, fields, problem in read_rows(path, "jsonl"):
        if problem or not isinstance(fields.get("input"), str):
            raise PromptError(f"{path}, row {position}: {problem or 'no text in the field input'}")
        label = fields.pop("output", fields.get("label"))
        rows.append(fields | {"label": label})
    return rows


def build_parser() -> ArgumentParser:
    parser = new_parser("nemo_generate", __doc__)
    add = parser.add_argument
    add("--model_path", required=True, help="any checkpoint that megarun opens")
    add("--prompts", nargs="+", default=_SAMPLE_PROMPTS, help="the texts to continue")
    add("--tp", type=int, default=1, help="tensor parallel size to run with")
    add("--pp", type=int, default=1, help="pipeline parallel size to run with")
    add("--ep", type=int, default=1, help="expert parallel size to run with")
    add("--etp", type=int, help="no effect: it follows from --tp and --ep")
    add("--devices", type=int, default=1, help="GPUs on each node; spare ones hold replicas")
    add("--nodes", type=int, default=1, help="more than 1 needs torchrun or Slurm")
    add("--temperature", type=float, default=1.0, help="0 is greedy")
    add("--top_p", type=float, default=0.95, help="0 is off (default: %(default)s)")
    add("--top_k", type=float, default=0, help="0 is off, and 1 greedy")
    add("--num_tokens_to_generate", type=int, default=25, help="(default: %(default)s)")
    add("--add_BOS", action="store_true", help="start with the BOS token")
    add("--max_batch_size", type=int, default=8, help="prompts that run together")
    add("--random_seed", type=int, default=MEGATRON_SEED, help="(default: %(default)s)")
    add("--fp8", action="store_true", help="multiply in 8-bit floats")
    add("--fp8_recipe", choices=["tensorwise", "delayed", "mxfp8"], default="tensorwise")
    add("--legacy_ckpt", action="store_true", help="no effect: old saves load as they are")
    add("--disable_flash_decode", action="store_true", help="no effect")
    return parser


def _run_script() -> None:
    args = build_parser().parse_args()
    trainer = Trainer(
        devices=args.devices,
        num_nodes=args.nodes,
        strategy=MegatronStrategy(args.tp, args.pp, expert_model_parallel_size=args.ep),
        plugins=MegatronMixedPrecision(fp8=args.fp8 and "hybrid", fp8_recipe=args.fp8_recipe),
    )
    params = SamplingParams(
        args.temperature, args.top_k, args.top_p, num_tokens_to_generate=args.num_tokens_to_generate
    )
    texts = generate(
        args.model_path,
        trainer,
        args.prompts,
        add_BOS=args.add_BOS,
        max_batch_size=args.max_batch_size,
        random_seed=args.random_seed,
        inference_params=params,
        text_only=True,
    )
    for prompt, text in zip(args.prompts, texts, strict=True):
        write(f"{prompt}\n{'*' * 50}\n{text}\n\n\n\n")


def main() -> None:
    run_program(_run_script)


if __name__ == "__main__":
    main()
