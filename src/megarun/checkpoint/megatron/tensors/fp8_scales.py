"""The delayed FP8 scales that Transformer Engine saves in each linear's `_extra_state`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from megarun.checkpoint.megatron.tensors.canonical_names import canonical_names
from megarun.checkpoint.storage.files import Blob, parsing
from megarun.checkpoint.storage.pickles import Record, unpickle
from megarun.checkpoint.storage.torch_save import read_torch_save
from megarun.tensors import LazyTensor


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
    if isinstance(state, Record):  # a BytesIO, from Transformer Engine 1
        state = load(state.state[0])
    elif isinstance(state, LazyTensor) and state.numel:
        functions = {"torch.storage._load_from_bytes": load}
        state = unpickle(state.read().numpy().tobytes(), functions=functions)
    return state if isinstance(state, dict) else {}
