"""python load_export_bridge.py CASES.json   (megatron-bridge 0.8.0, megatron-core 0.21.0)

Bridge builds a model from the config.json in each case's `hf` folder, on `ranks` ranks with the
fields of `layout`, and takes `run` as its pretrained checkpoint. See load_export.py."""

import write_modern_bridge as writer  # first: it maps torch.cuda to the CPU

# isort: split
import importlib
import json
import os
import sys
from pathlib import Path

import torch
from load_export import compare
from megatron.bridge.training import checkpointing
from megatron.bridge.training import config as configs
from megatron.bridge.training.state import GlobalState


def load(case):
    rotary = writer.RotaryEmbedding
    rotary._get_cached_emb = lambda self, length, at, *_: self._get_emb_and_scale(length, at)
    os.chdir(Path(case["hf"]).parent)  # `build` reads the folder named hf
    in_fp32 = {"bf16": False, "params_dtype": torch.float32, "pipeline_dtype": torch.float32}
    _, config, chunks = writer.build({"provider": case["layout"] | in_fp32}, False)
    for parameter in chunks[0].parameters():
        parameter.data.fill_(torch.nan)
    state = GlobalState()
    state._cfg = configs.ConfigContainer(
        model=config,
        checkpoint=configs.CheckpointConfig(pretrained_checkpoint=case["run"]),
        train=configs.TrainingConfig(),
        optimizer=configs.OptimizerConfig(),
        scheduler=configs.SchedulerConfig(),
        logger=configs.LoggerConfig(),
        tokenizer=configs.TokenizerConfig(),
        dataset=None,
    )
    checkpointing.load_checkpoint(state, chunks, None, None)
    compare(case, chunks)


if __name__ == "__main__":
    for case in json.loads(Path(sys.argv[1]).read_text()):
        importlib.import_module(f"megatron.bridge.models.{case['bridge']}")
        writer.cpu.run_ranks(case["ranks"], load, case)
