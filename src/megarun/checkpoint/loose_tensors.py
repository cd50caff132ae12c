"""Tensors that come alone, with no settings of their own, as parts of a model that is loaded."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property

from megarun.checkpoint.huggingface import names as huggingface
from megarun.checkpoint.huggingface.config import find_family
from megarun.checkpoint.huggingface.equivalent import equivalent_of, find_equivalent
from megarun.checkpoint.huggingface.families.deepseek import LATENT_EPSILON
from megarun.checkpoint.huggingface.families.dense import ERNIE
from megarun.checkpoint.huggingface.family import FamilySettings
from megarun.checkpoint.megatron import save as megatron
from megarun.checkpoint.megatron.names import usual_saved_name
from megarun.checkpoint.megatron.settings import megatron_conventions
from megarun.checkpoint.megatron.spellings import describes_huggingface_model
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.checkpoint.types import Checkpoint, check_shape, check_type, has_token_rows
from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.model.layers.mla import MlaConfig
from megarun.tensors import LazyTensor

EMBEDDING, OUTPUT = "embedding.weight", "output.weight"
_WRAPPERS = re.compile(r"((module|_orig_mod)\.)*")
_MEGATRON = re.compile(
    r"((model|module)\.)*(language_model\.)?(decoder|encoder|embedding|output_layer)\..*"
    r"|(module\.)*mtp\.layers\.\d+\.(enorm|hnorm|eh_proj|\w+_layer|final_layernorm)\..*"
)
Reader = Callable[[str, LazyTensor], dict[str, LazyTensor]]


def is_megatrons(name: str) -> bool:
    return bool(_MEGATRON.fullmatch(name))


class Naming:
    """Knows Hugging Face's names and Megatron's, whichever the model was saved under."""

    def __init__(self, checkpoint: Checkpoint, names: Collection[str] = ()) -> None:
        """`names` are all that will come, if that is known."""
        self._checkpoint, self._names = checkpoint, names
        self._config = config = replace(checkpoint.config, tied_output=False)
        self._declared = {weight.name: weight for weight in config.all_weights()}
        self._was_huggingface = "Hugging Face" in checkpoint.format

    def canonical(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        """Empty if it plays no part. A tied model's output is given as if it were not tied."""
        if is_megatrons(name):
            parts = self._read_megatron(name, tensor)
        else:
            parts = self._read_huggingface(_WRAPPERS.sub("", name, count=1), tensor)
        for canonical, part in parts.items():
            if not (declared := self._declared.get(canonical)):
                raise CheckpointError(f"{name} is not one of this model's tensors")
            shape = declared.shape
            if has_token_rows(canonical) and part.shape[:1] > shape[:1]:
                parts[canonical] = part = part.narrow(0, 0, shape[0])
            check_shape(name, part, *shape)
            if declared.is_integer:
                check_type(name, part, declared)
            elif not part.dtype.is_floating_point or part.dtype.itemsize < 2:
                raise CheckpointError(f"{name} is {part.dtype}; give it in 16 or 32 bits")
        return parts

    def usual_names(self, canonical: Sequence[str], like: str) -> list[str]:
        """In the same convention as `like`."""
        config, wanted = self._checkpoint.config, set(canonical)
        if is_megatrons(like):
            return list(dict.fromkeys(usual_saved_name(name, config) for name in canonical))
        saved = huggingface.from_canonical(self._checkpoint.weights, config, self.family)
        return [name for name, t in saved.items() if wanted & self.canonical(name, t).keys()]

    @cached_property
    def family(self) -> FamilySettings:
        saved = self._checkpoint.settings
        if self._was_huggingface or any(map(describes_huggingface_model, saved.layers)):
            return FamilySettings(find_family(saved), saved)
        # Only names are wanted, which an epsilon that no family can state does not change.
        config = self._checkpoint.config
        config = replace(config, post_norm_epsilon=config.post_norm_epsilon and config.norm_epsilon)
        config = config.changing(MlaConfig, lambda it: replace(it, norm_epsilon=LATENT_EPSILON))
        family = equivalent_of(replace(self._checkpoint, config=config))
        if saved.peek("rotary_interleaved") and not family.is_on("rope_interleave"):
            _refuse_two_row_orders(config, family)
        return family

    @cached_property
    def _read_huggingface(self) -> Reader:
        return huggingface.canonical_reader(self._config, self.family)

    @cached_property
    def _read_megatron(self) -> Reader:
        settings = self._checkpoint.settings
        if self._was_huggingface:
            settings = SavedSettings([megatron_conventions(self.family)])
            # Megatron's hybrid model numbers each mixer and each MLP as a layer of its own.
            if any(f"decoder.layers.{self._config.num_layers}." in name for name in self._names):
                pattern = SettingsSource("the tensors' names", {"hybrid_override_pattern": "GE"})
                settings.layers = [*settings.layers, pattern]
        return megatron.canonical_reader(self._config, settings)


def _refuse_two_row_orders(config: ModelConfig, family: FamilySettings) -> None:
    """Llama and ERNIE 4.5 have the same maths and names, but order a head's rows differently."""
    other = find_equivalent(config, ERNIE.model_type)
    if other.is_on("rope_interleave"):
        raise CheckpointError(
            "under Hugging Face's names, this model's tensors could be those of "
            f"{family.family.architecture} or of {other.family.architecture}, whose rows are in "
            "another order. Give `load` its config.json as `config`, or use Megatron's names"
        )
