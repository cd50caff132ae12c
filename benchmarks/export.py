"""Time and memory of export, diff and verify, against plain reading and copying of the same bytes.

    python benchmarks/export.py [--layers 22] [--bridge PYTHONPATH]

Each job runs in a fresh process, and is timed from after its imports. Its memory is how far the
peak rose from there. The copy is synced to the disk, as an export is. `--bridge` names unpacked
wheels of Megatron-Bridge and megatron-core (see tests/writers/megatron), whose import is then
timed too. Linux only. It needs about 3 GB of disk for each GB of weights.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from megarun.checkpoint.random_shapes import SHAPES, with_random_weights
from megarun.jobs.export import export_checkpoint
from megarun.model.layers.attention import AttentionConfig
from megarun.model.layers.mlp import MlpConfig

WRITERS = Path(__file__).resolve().parents[1] / "tests/writers/megatron"
MEGARUN = """
import os, shutil
from megarun.checkpoint.loader import open_checkpoint as opened
from megarun.jobs.diff.changes import diff_checkpoints
from megarun.jobs.export import export_checkpoint
from megarun.jobs.export.megatron import export_megatron
from megarun.jobs.verify import compare_checkpoints

def copy():
    for path in Path(shutil.copytree("hf", "out")).iterdir():
        with path.open("ab") as file:
            os.fsync(file.fileno())

def read_both():
    buffer = bytearray(1 << 22)
    for path in [*Path("hf").glob("*.safetensors"), *Path("run").glob("*/*.distcp")]:
        with path.open("rb") as file:
            while file.readinto(buffer):
                pass
"""
BRIDGE = """
import os, write_modern_bridge as writer, torch, megatron.bridge.models.llama.llama_bridge
torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)

def bridge():
    bridge, _, chunks = writer.build({"provider": {}}, True)
    bridge.save_megatron_model(chunks, "out")
"""
PROGRAM = """
import logging, time
from pathlib import Path
{imports}
logging.disable()
def kilobytes(name):
    return int(Path("/proc/self/status").read_text().split(name + ":")[1].split()[0])
Path("/proc/self/clear_refs").write_text("5")  # resets the peak
before, start = kilobytes("VmRSS"), time.perf_counter()
{job}
print(time.perf_counter() - start, (kilobytes("VmHWM") - before) / 1000)
"""
JOBS = {  # each with the one that it is compared with
    "copy": ("copy()", "copy"),
    "to Megatron": ("export_megatron(opened('hf'), Path('run'))", "copy"),
    "to Hugging Face": ("export_checkpoint(opened('run'), Path('out'))", "copy"),
    "read both": ("read_both()", "read both"),
    "diff": ("diff_checkpoints(opened('hf'), opened('run'))", "read both"),
    "verify": ("assert compare_checkpoints(opened('hf'), opened('run')).is_same", "read both"),
}


def write_model(folder, num_layers):
    """The shape of a Llama with a billion weights."""
    llama = SHAPES["llama3-8b"]
    config = replace(
        llama, layers=llama.layers[:1] * num_layers, vocab_size=32000, hidden_size=2048
    )
    config = config.changing(AttentionConfig, lambda it: replace(it, num_heads=16, num_kv_heads=4))
    config = config.changing(MlpConfig, lambda it: replace(it, mlp_size=5632))
    export_checkpoint(with_random_weights("llama", config), folder)
    return sum(file.stat().st_size for file in folder.iterdir())


def measure(folder, imports, job, **variables):
    """Seconds and megabytes."""
    command = [sys.executable, "-c", PROGRAM.format(imports=imports, job=job)]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(done.stderr)
    shutil.rmtree(folder / "out", ignore_errors=True)
    return tuple(map(float, done.stdout.split()[-2:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--bridge", metavar="PYTHONPATH")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, figures = Path(scratch), {}
        print(f"{write_model(folder / 'hf', args.layers) / 1e9:.2f} GB")
        for name, (job, baseline) in JOBS.items():
            seconds, megabytes = figures[name] = measure(folder, MEGARUN, job)
            ratio = seconds / figures[baseline][0]
            print(f"{name:16}{seconds:6.2f} s{megabytes:6.0f} MB{ratio:6.2f} x {baseline}")
        if args.bridge:
            path = os.pathsep.join([str(WRITERS), args.bridge])
            theirs = measure(folder, BRIDGE, "bridge()", PYTHONPATH=path)
            time, memory = (a / b for a, b in zip(theirs, figures["to Megatron"], strict=True))
            print(
                f"{'Bridge':16}{theirs[0]:6.2f} s{theirs[1]:6.0f} MB"
                f"{time:6.2f} x megarun's time, {memory:.1f} x its memory"
            )


if __name__ == "__main__":
    main()
