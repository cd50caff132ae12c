"""Generate, score and serve from Megatron-LM and NeMo checkpoints, as training left them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from megarun.errors import (
    CheckpointError,
    ContextLengthError,
    DivergedError,
    EngineError,
    MegarunError,
    OptionError,
    PromptError,
)
from megarun.options import Options
from megarun.results import CallPiece, Choice, Delta, Result, Score, ToolCall
from megarun.util import collector_paused

if TYPE_CHECKING:
    from megarun.checkpoint.loader import Save, saves
    from megarun.llm import LLM
    from megarun.loader import follow, load

__version__ = "0.3.0"
__all__ = [
    "LLM",
    "CallPiece",
    "CheckpointError",
    "Choice",
    "ContextLengthError",
    "Delta",
    "DivergedError",
    "EngineError",
    "MegarunError",
    "OptionError",
    "Options",
    "PromptError",
    "Result",
    "Save",
    "Score",
    "ToolCall",
    "follow",
    "load",
    "saves",
]

# Imported on first use, so that `import megarun` does not wait for torch.
_HEAVY_NAMES = {
    "LLM": "megarun.llm",
    "follow": "megarun.loader",
    "load": "megarun.loader",
    "Save": "megarun.checkpoint.loader",
    "saves": "megarun.checkpoint.loader",
}


def __getattr__(name: str) -> Any:
    if name in _HEAVY_NAMES:
        with collector_paused():
            return getattr(import_module(_HEAVY_NAMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
