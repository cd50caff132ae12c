"""A model as Megatron Core would hold it in one process, whatever names it was saved under."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megarun.checkpoint.megatron.names import canonical_names, join_named_parts
from megarun.checkpoint.storage.files import Blob, parsing
from megarun.checkpoint.storage.pickles import InertObject, read_torch_save, unpickle
from megarun.checkpoint.storage.tensor_files import Contents, check_tiled
from megarun.checkpoint.types import join_gated
from megarun.errors import CheckpointError
from megarun.tensors import LazyTensor, Mosaic, concat

EMBEDDING = "embedding.word_embeddings.weight"
POSITIONS = "embedding.position_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
OUTPUT = "output_layer.weight"
FREQUENCIES = "rotary_pos_emb.inv_freq"
EXTRA_STATE = "._extra_state"

_WRAPPERS = re.compile(r"((model|module)\.)*")
_TRAINING_ONLY = re.compile(
    r"(optimizer|opt_param_scheduler|mtp_layers)\..*|(chained_|rng_state|rerun_state).*"
    r"|(.*\.)?_extra_state|.*\.router\.local_tokens_per_expert"
    r"|.*attention\.rotary_emb\.inv_freq"  # Pai-Megatron-Patch's copies of what the settings give
)

# Where a name lacks a number, the tensor's next dim counts layers or experts.
_STACKS = (
    (re.compile(r"^decoder\.layers\.(?=\D)"), "decoder.layers.{}."),
    (re.compile(r"\.mlp\.experts\.experts\."), ".mlp.experts.{}."),
)
_MAX_STACK = 1 << 14


@dataclass(frozen=True)
class SavedModel:
    """Tensors are whole, and named `decoder.layers.3.mlp.experts.5.linear_fc1.weight` and so on.

    A gated `linear_fc1` is every gate row, then every up row. Unknown names are kept as they are.
    """

    tensors: Mapping[str, LazyTensor]
    ignored: Sequence[str] = ()
    layout: Mapping[str, int] = field(default_factory=dict)  # where the files show it
    # By module, each rank's `_extra_state`: a blob that holds it, or the unpickled value.
    extra_states: Mapping[str, Sequence[object]] = field(default_factory=dict)
    precore_layers: str | None = None  # who built the layers: "megatron" or "transformer_engine"

    @property
    def num_embedding_rows(self) -> int:
        """0 if it has no embedding, which a later check reports."""
        table = self.tensors.get(EMBEDDING)
        return table.shape[0] if table and table.shape else 0


def unwrapped(name: str) -> str:
    """Without the prefixes that training wrappers add."""
    return _WRAPPERS.sub("", name, count=1)


def is_training_only(name: str) -> bool:
    # The whole name counts: an optimizer's keys end with those of the model.
    return bool(_TRAINING_ONLY.fullmatch(name))


# Applied in order.
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^language_model\.(encoder|transformer)\.", "decoder."),
        (r"^language_model\.(?!decoder\.)", ""),
        (r"^word_embeddings(_for_head)?\.", "output_layer."),
        (r"^(decoder\.)?final_(layer)?norm\.", "decoder.final_layernorm."),
        (r"\.conv1d_(weight|bias)", r".conv1d.\1"),
        (r"^(mtp\.layers\.\d+)\.transformer_layer\.", r"\1.mtp_model_layer."),
        (r"\.inner_layer\.", "."),  # within a hybrid's hyper-connection
        (r"\.mamba_mixer\.", ".mixer."),
        (r"\.input_norm\.", ".input_layernorm."),
        (r"\.post_(attention|self_attn)_(layer)?norm\.", ".pre_mlp_layernorm."),
        (r"\.attention\.", ".self_attention."),
        (r"attention\.(query_key_value|layernorm_qkv)\.", "attention.linear_qkv."),
        (r"attention\.(dense|proj)\.", "attention.linear_proj."),
        (r"\.mlp\.dense_h_to_4h\.", ".mlp.linear_fc1."),
        (r"\.mlp\.dense_h_to_4h_2\.(weight|bias)$", r".mlp.linear_fc1.\1_v"),
        (r"\.mlp\.dense_4h_to_h\.", ".mlp.linear_fc2."),
        (r"\.layernorm_mlp\.layer_norm_", ".pre_mlp_layernorm."),
        (r"\.layernorm_mlp\.fc([12])_", r".mlp.linear_fc\1."),
        # Pai-Megatron-Patch's older copies of the model.
        (r"\.mlp\.shared_expert\.", ".mlp.shared_experts."),
        (r"\.mlp\.shared_expert_gate\.weight$", ".mlp.shared_experts.gate_weight"),
        # The spellings of one numbered expert.
        (r"\.experts\.(local_)?experts\.(?=\d)", ".experts."),
        (r"\.experts\.(linear_fc[12]\.(?:weight|bias))(\d+)(_[wv])?$", r".experts.\2.\1\3"),
    )
]
_UP_HALF = re.compile(r"(.*\.linear_fc1\.(?:weight|bias))_v")


def to_core_name(name: str, has_post_norms: bool = False) -> str:
    if has_post_norms:  # without them, this is early Megatron Core's name for the MLP's norm
        name = name.replace(
            ".post_self_attn_layernorm.", ".self_attention.linear_proj.post_layernorm."
        )
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def join_glu_halves(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Some writers keep the gate in `linear_fc1.weight_w`, and the rest in `weight_v`."""
    joined = dict(tensors)
    for name, up in tensors.items():
        if half := _UP_HALF.fullmatch(name):
            gate_name = next((n for n in (half[1], f"{half[1]}_w") if n in tensors), None)
            if gate_name and up.shape and tensors[gate_name].shape == up.shape:
                joined[half[1]] = concat([joined.pop(gate_name), joined.pop(name)])
    return joined


def from_sharded(contents: Contents) -> SavedModel:
    relevant: dict[str, Mosaic] = {}
    ignored = list(dict.fromkeys(key.partition("/")[0] for key in contents.objects))
    has_post_norms = any(".post_mlp_layernorm." in name for name in contents.tensors)
    for name, tensor in contents.tensors.items():
        if is_training_only(unwrapped(name)) or not tensor.numel:
            ignored.append(name)
        else:
            check_tiled(name, tensor)
            if (
                relevant.setdefault(to_core_name(unwrapped(name), has_post_norms), tensor)
                is not tensor
            ):
                raise CheckpointError(f"{name} is saved under two names")

    tensors: dict[str, LazyTensor] = {}
    for name, tensor in relevant.items():
        num_ranks = _count_interleaved_ranks(name, relevant)
        for part_name, part in _unstack(name, tensor):
            if part_name in tensors:
                raise CheckpointError(f"{part_name} is saved twice")
            tensors[part_name] = join_gated(part.chunks(num_ranks)) if num_ranks > 1 else part
    tensors = join_named_parts(join_glu_halves(tensors))
    return SavedModel(tensors, ignored, extra_states=_extra_states(contents))


def _unstack(name: str, tensor: LazyTensor) -> Iterator[tuple[str, LazyTensor]]:
    for pattern, numbered in _STACKS:
        if pattern.search(name) and len(tensor.shape) > 1 and tensor.shape[0] <= _MAX_STACK:
            for index, part in enumerate(tensor.unbind()):
                yield from _unstack(pattern.sub(numbered.format(index), name, count=1), part)
            return
    yield name, tensor


def _count_interleaved_ranks(name: str, tensors: Mapping[str, Mosaic]) -> int:
    """Before 0.8, a gated bias kept each rank's [gate; up] together, unlike its weight.

    That shows in its chunks, which are twice as long as the weight's.
    """
    weight = tensors.get(name.removesuffix("bias") + "weight")
    bias = tensors[name]
    is_pair = name.endswith("linear_fc1.bias") and weight and weight.shape[:-1] == bias.shape != ()
    if not weight or not is_pair:
        return 1
    length = bias.pieces[0][1].shape[-1]
    is_interleaved = length == 2 * weight.pieces[0][1].shape[-2] and bias.shape[-1] % length == 0
    return bias.shape[-1] // length if is_interleaved else 1


def _extra_states(contents: Contents) -> dict[str, list[object]]:
    states: dict[str, list[object]] = defaultdict(list)
    for key, blob in contents.objects.items():
        module, found, shard = unwrapped(key).partition(f"{EXTRA_STATE}/shard_")
        if found:
            indices = map(int, re.findall(r"[0-9]{1,9}", shard))
            for pattern, numbered in _STACKS:
                if pattern.search(module):
                    module = pattern.sub(numbered.format(next(indices, 0)), module)
            states[module].append(blob)
    return states


def read_fp8_scales(
    extra_states: Mapping[str, Sequence[object]], weights: Collection[str]
) -> dict[str, tuple[float, float]]:
    """(input, weight), by canonical name. The smallest of the ranks' scales overflows on none."""
    scales: dict[str, tuple[float, float]] = {}
    for module, states in extra_states.items():
        names = [name for name in canonical_names(f"{module}.weight") if name in weights]
        with parsing(f"the _extra_state of {module}"):
            decoded = [_decode(module, state) for state in states] if names else []
            saved = [state["scale_fwd"].read() for state in decoded if "scale_fwd" in state]
            if saved:
                inputs, weight = (min(float(scale[i]) for scale in saved) for i in (0, 1))
                scales |= dict.fromkeys(names, (inputs, weight))
    return scales


def _decode(name: str, state: Any) -> dict[str, Any]:
    def load(data: bytes) -> Any:
        return read_torch_save(Blob.of_bytes(f"the _extra_state of {name}", data))

    if isinstance(state, Blob):
        state = read_torch_save(state)
    if isinstance(state, list):  # torch_dist's wrapping
        (state,) = state
    if isinstance(state, InertObject):  # a BytesIO, from Transformer Engine 1
        state = load(state.state[0])
    elif isinstance(state, LazyTensor) and state.numel:
        functions = {"torch.storage._load_from_bytes": load}
        state = unpickle(state.read().numpy().tobytes(), functions=functions)
    return state if isinstance(state, dict) else {}
