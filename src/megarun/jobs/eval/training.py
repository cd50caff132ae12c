"""What a save says about how it was trained: its samples' length and masks, and its progress."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from megarun.checkpoint.megatron.settings.run_config import RUN_CONFIG
from megarun.checkpoint.megatron.tokenizer import has_old_tokenizers
from megarun.checkpoint.storage.files import Blob
from megarun.checkpoint.storage.torch_save import read_torch_save
from megarun.checkpoint.types import Checkpoint
from megarun.tensors import LazyTensor

# For a model that does not say: its whole context may be far longer than a validation set.
_USUAL_LENGTH = 2048
# The first that is saved wins. NeMo 1 has a `seq_length` too, which it does not train with.
_SPELLINGS = {
    "seq_length": ("sequence_length", "encoder_seq_length", "seq_length"),
    "inter_document_masking": ("inter_document_masking", "dataloader_inter_document_masking"),
    "create_attention_mask": ("create_attention_mask", "create_attention_mask_in_dataloader"),
}


@dataclass(frozen=True)
class Packing:
    """How documents become samples. The names are Megatron's."""

    seq_length: int
    reset_position_ids: bool = False
    reset_attention_mask: bool = False
    eod_mask_loss: bool = False
    inter_document_masking: bool = False
    pad_id: int | None = None  # a target that is this does not count


def packing_of(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Packing:
    saved = _SavedValues(checkpoint)
    values = {each.name: saved.get(each.name) for each in fields(Packing)}
    if saved.get("create_attention_mask") is False or ignores_attention_mask(checkpoint):
        values["reset_attention_mask"] = False  # no mask reached the model
    values["seq_length"] = values["seq_length"] or min(
        checkpoint.config.context_length, _USUAL_LENGTH
    )
    values = {name: value or False for name, value in (values | {**overrides}).items()}
    values["pad_id"] = _pad_id(checkpoint)
    return Packing(**values)


def ignores_attention_mask(checkpoint: Checkpoint) -> bool:
    """Transformer Engine's causal attention and FlashAttention never read the mask."""
    peek = checkpoint.settings.peek
    is_te = peek("transformer_impl") == "transformer_engine" or peek("transformer_engine")
    is_fused = is_te or any(map(peek, ("mcore_gpt", "use_flash_attn", "use_flash_attention")))
    return bool(is_fused and not peek("use_arbitrary_attention_mask"))


def _pad_id(checkpoint: Checkpoint) -> int | None:
    """As Megatron's GPTDataset finds it."""
    settings, tokenizer = checkpoint.settings, checkpoint.tokenizer
    kind = settings.peek("tokenizer_type")
    if checkpoint.format.startswith("NeMo") or tokenizer.pad_id is None or tokenizer.pad_id < 0:
        return None
    # Of the older classes, only these two name a pad token.
    has_old_class = kind is not None and has_old_tokenizers(settings)
    if has_old_class and kind not in ("SentencePieceTokenizer", "GPTSentencePieceTokenizer"):
        return None
    is_ambiguous = tokenizer.pad_id == tokenizer.eos_id
    return (
        None
        if is_ambiguous and not settings.peek("allow_ambiguous_pad_tokens")
        else tokenizer.pad_id
    )


def consumed_tokens(checkpoint: Checkpoint) -> int | None:
    saved, state = _SavedValues(checkpoint), checkpoint.path / "train_state.pt"
    samples = saved.get("consumed_train_samples")
    if not samples and state.is_file():
        values = read_torch_save(Blob.of_file(state))
        samples = values.get("consumed_train_samples") if isinstance(values, dict) else None
        samples = samples.read().item() if isinstance(samples, LazyTensor) else samples
    if not samples and (match := re.search(r"consumed_samples=(\d+)", checkpoint.path.name)):
        samples = int(match[1])
    length = saved.get("seq_length")
    return samples * length if type(samples) is type(length) is int and samples else None


class _SavedValues:
    """Megatron's arguments, NeMo 1's `data` section, or the data set of a run_config.yaml."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._settings, file = checkpoint.settings, checkpoint.path / RUN_CONFIG
        config = Blob.of_file(file).read_settings() if file.is_file() else {}
        section = (config.get("data") or config).get("dataset")
        self._dataset = section if isinstance(section, dict) else {}

    def get(self, name: str) -> Any:
        for each in _SPELLINGS.get(name, (name,)):
            found = self._dataset.get(each), *map(self._settings.peek, (each, f"data.{each}"))
            if (value := next((v for v in found if isinstance(v, int)), None)) is not None:
                return value
        return None
