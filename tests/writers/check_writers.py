"""`make check-writers`: what do the newest megatron-core and Megatron-Bridge write that megarun
does not know? Exits 1 if a save opens with wrong logits, or has an unknown setting.

It unpacks their wheels under WORK, writes the tiny saves of megatron/recipes-modern.json with
them, and opens each. Classes and families come from reading Bridge's source.
"""

import json
import logging
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import torch
from safetensors.torch import load_file

import megarun
from megarun.checkpoint.huggingface.families import FAMILIES
from megarun.checkpoint.megatron.run_config import (
    IMPLIED_BY_SPEC,
    PLAIN_LAYER_SPECS,
    is_known_class,
)

WRITERS = Path(__file__).parent / "megatron"
HELPERS = "six einops pillow datasets"


def install(work):
    """Unpacked, not installed: their requirements would pull in a CUDA build of torch."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    wheels, site = work / "wheels", work / "site"
    newest = "--no-deps", "--only-binary", ":all:", "--python-version", "3.12"
    packages = "megatron-core", "megatron-bridge"
    subprocess.run([*pip, "download", *newest, "--dest", wheels, *packages], check=True)
    subprocess.run([*pip, "install", *HELPERS.split()], check=True)
    for wheel in wheels.iterdir():
        zipfile.ZipFile(wheel).extractall(site)
    return site, dict(wheel.name.split("-")[:2] for wheel in wheels.iterdir())


def write_saves(work, site, core_version):
    """Gives the folder of each save, or None where its writer failed."""
    recipes = json.loads((WRITERS / "recipes-modern.json").read_text())
    recipes = {name: recipe | {"megatron_core": core_version} for name, recipe in recipes.items()}
    (work / "recipes.json").write_text(json.dumps(recipes))
    for name, recipe in recipes.items():
        script = "write_modern_bridge.py" if "bridge" in recipe else "write_modern.py"
        command = [sys.executable, WRITERS / script, work / "recipes.json", work / "saves", name]
        with (work / f"{name}.log").open("w") as log:
            variables = os.environ | {"PYTHONPATH": str(site)}
            subprocess.run(command, env=variables, stdout=log, stderr=log, check=False)
        folder = work / "saves" / name
        yield name, folder if (folder / "about.json").is_file() else None


def check_save(folder):
    """Gives a verdict, and whether it is a silent fault."""
    try:
        llm = megarun.load(folder / "checkpoint", dtype="float32", progress=False)
    except megarun.MegarunError as error:
        return f"refused: {error}", False
    with llm:
        expected = load_file(folder / "expected.safetensors")
        actual = torch.stack([llm.logits(ids) for ids in expected["input_ids"]])
        gap = float((actual - expected["logits"]).abs().max())
        unknown = [*llm.checkpoint.settings.unknown(), *llm.checkpoint.settings.assumed]
    verdict = f"logits within {gap:.1e}; unknown or absent settings: {', '.join(unknown) or 'none'}"
    return verdict, not gap < 2e-4 or bool(unknown)


def unknown_code(site):
    source = "\n".join(path.read_text() for path in (site / "megatron/bridge/models").rglob("*.py"))
    classes = re.findall(r"^class (\w+Model(?:Provider|Config))\(", source, re.MULTILINE)
    specs = re.findall(r"^def ([a-z]\w+_(?:layer|block|stack)_spec)\(", source, re.MULTILINE)
    bridges = re.findall(r"register_bridge\(\s*source=\"?(\w+ForCausalLM)", source)
    known = {family.architecture for family in FAMILIES.values()}
    return {
        "classes": {name for name in classes if not is_known_class(name)},
        "layer specs": {name for name in specs if not PLAIN_LAYER_SPECS.fullmatch(name)}
        - set(IMPLIED_BY_SPEC),
        "families": set(bridges) - known,
    }


def main(work):
    logging.getLogger("megarun").setLevel(logging.ERROR)
    site, versions = install(work)
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    is_faulty = False
    for name, folder in write_saves(work, site, versions["megatron_core"]):
        verdict, fault = check_save(folder) if folder else (f"not written: see {name}.log", True)
        print(f"{name}: {verdict}", flush=True)
        is_faulty |= fault
    for kind, names in unknown_code(site).items():
        print(f"\nUnknown {kind} ({len(names)}): {', '.join(sorted(names))}")
    return int(is_faulty)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
