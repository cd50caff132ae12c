"""A folder that Hugging Face's PEFT saved."""

import re
from collections.abc import Iterator
from pathlib import Path

from megarun.checkpoint.huggingface.family import FamilySettings
from megarun.checkpoint.huggingface.names import stacks_transposed
from megarun.checkpoint.huggingface.save import read_pickled
from megarun.checkpoint.lora import OnExperts, SavedAdapter, read_pair
from megarun.checkpoint.saved_settings import (
    SavedSettings,
    SettingsSource,
    is_about_training,
    is_off,
)
from megarun.checkpoint.storage.files import DiskFolder, IncompleteError, parsing
from megarun.checkpoint.storage.tensor_files import read_safetensors
from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.model.layers.moe import MoeConfig
from megarun.model.lora import LowRank
from megarun.tensors import LazyTensor

CONFIG = "adapter_config.json"
_WEIGHTS, _PICKLED = "adapter_model.safetensors", "adapter_model.bin"
_DOWN = re.compile(r"(.*)\.lora_(A\.weight|embedding_A)")
# A second stack's wrapper goes around the first's.
_EXPERTS = re.compile(r"(.*\.experts)(\.base_layer)*")
_STACKS = ("gate_up_proj", "up_proj", "down_proj")
_SIDES_KNOWN_SINCE = [0, 19, 1]
_REFUSED = (
    *("use_dora", "lora_bias", "use_qalora", "layer_replication"),
    *("trainable_token_indices", "alora_invocation_tokens", "ensure_weight_tying"),
)
# The other ways of starting change the base model too, and do not save it.
_PLAIN_STARTS = (True, "gaussian", "eva", "orthogonal")
# These chose the tensors that were saved, or mattered only in training.
_IRRELEVANT = re.compile(
    r"r|rank_pattern|bias|(target|exclude)_modules|target_parameters|modules_to_save"
    r"|layers_(pattern|to_transform)"
    r"|fan_in_fan_out|auto_mapping|inference_mode|revision|task_type|peft_version|lora_dropout"
    r"|megatron_\w+|qalora_group_size|(eva|corda|loftq|lora_ga|runtime)_config|lorap_\w+|lora_dtype"
)
_READ = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights")


def recognizes(path: Path) -> bool:
    """A folder that also has a whole model is that model."""
    is_whole = any(path.glob("model*.safetensors")) or any(path.glob("pytorch_model*.bin"))
    return (path / CONFIG).is_file() and not is_whole


def read(path: Path) -> SavedAdapter:
    folder = DiskFolder(path)
    values = folder.blob(CONFIG).read_settings()
    settings = SavedSettings([SettingsSource(CONFIG, values)])
    if settings.require(str, "peft_type") != "LORA":
        raise settings.unsupported("peft_type")
    settings.refuse(*_REFUSED)
    settings.refuse("init_lora_weights", harmless=_PLAIN_STARTS)
    known = {*_READ, *_REFUSED, "base_model_name_or_path"}
    unknown = {
        name: value
        for name, value in values.items()
        if not (is_off(value) or name in known or _IRRELEVANT.fullmatch(name))
    }
    # Each of PEFT's variants of LoRA is switched on by a setting of one of these forms.
    settings.refuse(*(k for k in unknown if k.startswith("use_") or k.endswith("_config")))
    unknown = {name: value for name, value in unknown.items() if not is_about_training(name)}

    left, changes, on_experts = _read_tensors(folder), {}, []
    is_stabilized = bool(settings.get(bool, "use_rslora"))
    version = re.findall(r"\d{1,9}", settings.get(str, "peft_version") or "")
    for match in [*filter(None, map(_DOWN.fullmatch, left))]:
        module, up = match[1], left.pop(f"{match[1]}.lora_{match[2].replace('A', 'B')}", None)
        alpha = _alpha(_target_name(module, settings), settings)
        change = read_pair(match[0], left.pop(match[0]), up, alpha)
        if experts := _EXPERTS.fullmatch(module):
            alphas = {stack: _alpha(f"{experts[1]}.{stack}", settings) for stack in _STACKS}
            is_known = list(map(int, version)) >= _SIDES_KNOWN_SINCE
            on_experts.append((experts[1], OnExperts(change, alphas, is_stabilized, is_known)))
            continue
        if is_stabilized:
            change = change._replace(scale=change.scale * len(change.down) ** 0.5)
        changes[f"{module}.weight"] = change.transposed() if "embedding" in match[2] else change
    if not (changes or on_experts):
        raise CheckpointError(f"{path} holds no LoRA matrices")
    replaced = {name.replace(".base_layer.", "."): tensor for name, tensor in left.items()}
    base = settings.get(str, "base_model_name_or_path")
    revision = settings.get(str, "revision")
    return SavedAdapter(
        path, "PEFT LoRA", changes, replaced, base or None, revision or None, unknown, on_experts
    )


def by_expert(
    adapter: SavedAdapter, config: ModelConfig, settings: FamilySettings
) -> Iterator[tuple[str, LowRank]]:
    """The changes to stacks of experts, under the names of each expert's own matrices."""
    if not (experts := config.first(MoeConfig)):
        raise CheckpointError(f"{adapter.path} adapts experts, and its base model has none")
    count, width = experts.num_experts, experts.latent_size or config.hidden_size
    parts = ("gate", "up") if experts.gated else ("up",)
    shapes = {parts: (len(parts) * experts.size, width), ("down",): (width, experts.size)}
    is_flipped = _has_sides_flipped(adapter, list(shapes.values()), settings)
    for module, (whole, alphas, is_stabilized, _) in adapter.on_experts:
        shape = whole.shape[::-1] if is_flipped else whole.shape
        fitting = [names for names, own in shapes.items() if own == shape]
        rank, spare = divmod(len(whole.down), count)
        if len(fitting) != 1 or spare:
            raise CheckpointError(f"the adapter of {module} does not fit one stack of its experts")
        (names,) = fitting
        scale = alphas[f"{'_'.join(names)}_proj"] / (rank**0.5 if is_stabilized else rank)
        for index in range(count):
            change = LowRank(whole.up[:, index::count], whole.down[index * rank :][:rank], scale)
            change = change.transposed() if is_flipped else change
            for place, name in enumerate(names):
                up = change.up.chunk(len(names))[place]
                if settings.is_on("alternating_gate_up"):
                    up = change.up[place :: len(names)]
                yield f"{module}.{index}.{name}_proj.weight", change._replace(up=up)


def _has_sides_flipped(
    adapter: SavedAdapter, shapes: list[tuple[int, int]], settings: FamilySettings
) -> bool:
    """Whether B is on the side of the inputs. Square matrices do not show it."""
    for _, (change, *_) in adapter.on_experts:
        if (change.shape in shapes) != (change.shape[::-1] in shapes):
            return change.shape not in shapes
    if not adapter.on_experts[0][1].has_known_sides:
        raise CheckpointError(
            f"the shapes of the experts' adapters in {adapter.path} do not show which side is A's, "
            "and PEFT before 0.19.1 was not consistent about it; merge it with that PEFT"
        )
    # PEFT takes a stack to be transposed only where transformers says so, as it does for gpt-oss.
    return stacks_transposed(settings) and settings.family.model_type != "gpt_oss"


def _target_name(module: str, settings: SavedSettings) -> str:
    """What PEFT matches its patterns against: the weight's name, if the target is a parameter."""
    targets = settings.get(list, "target_parameters") or ()
    is_parameter = any(f".{module}.weight".endswith(f".{target}") for target in targets)
    return f"{module}.weight" if is_parameter else module


def _alpha(module: str, settings: SavedSettings) -> float:
    with parsing(f"alpha_pattern in {CONFIG}"):
        for pattern, alpha in (settings.peek("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(alpha)
    return settings.get(float, "lora_alpha", default=8.0)


def _read_tensors(folder: DiskFolder) -> dict[str, LazyTensor]:
    if _WEIGHTS in folder:
        saved = read_safetensors(folder.blob(_WEIGHTS))
    elif _PICKLED in folder:
        saved = read_pickled(folder.blob(_PICKLED))
    else:
        raise IncompleteError(f"{folder} has no weights: {_WEIGHTS} is missing")
    return {name.removeprefix("base_model.model."): tensor for name, tensor in saved.items()}
