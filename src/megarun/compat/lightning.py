"""Lightning's trainer and NeMo's plug-ins for it, as plain settings.

Each takes any keyword. Those that are not named here concern training, and are only kept.
"""

from collections.abc import Iterable
from typing import Any

import torch

from megarun.compat.shared import Hardware, is_rank_0, job_size
from megarun.distributed.layout import Layout
from megarun.engine.launch.environment import current_job
from megarun.errors import OptionError
from megarun.fields import one_of

_DEVICES = {"auto": "auto", "gpu": "auto", "cuda": "auto", "cpu": "cpu"}
_DTYPES = {"16": "float16", "bf16": "bfloat16", "32": "float32"}


class PlainSettings:
    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"


class NLPDDPStrategy(PlainSettings):
    """NeMo 1 takes its parallel sizes from the model's config."""


class NLPSaveRestoreConnector(PlainSettings):
    model_extracted_dir: str | None = None


class MegatronStrategy(PlainSettings):
    tensor_model_parallel_size = 1
    pipeline_model_parallel_size = 1
    expert_model_parallel_size = 1
    expert_tensor_parallel_size: int | None = None
    context_parallel_size = 1
    ckpt_load_strictness: Any = None

    def __init__(
        self,
        tensor_model_parallel_size: int = 1,
        pipeline_model_parallel_size: int = 1,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.tensor_model_parallel_size = tensor_model_parallel_size
        self.pipeline_model_parallel_size = pipeline_model_parallel_size


class MegatronMixedPrecision(PlainSettings):
    fp8: str | None = None
    fp8_recipe = "delayed"

    def __init__(self, precision: str = "bf16-mixed", **settings: Any) -> None:
        super().__init__(precision=precision, **settings)


class Trainer(PlainSettings):
    accelerator = "auto"
    devices: Any = 1
    num_nodes = 1
    precision: int | str | None = None
    strategy: Any = None
    plugins: Any = None

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"strategy": MegatronStrategy()} | settings)

    @property
    def global_rank(self) -> int:
        return job.rank if (job := current_job()) else 0

    @property
    def local_rank(self) -> int:
        return job.local_rank if (job := current_job()) else 0

    @property
    def world_size(self) -> int:
        return job_size()

    @property
    def is_global_zero(self) -> bool:
        return is_rank_0()

    def predict(self, model: Any, dataloaders: Iterable[Any]) -> list[Any]:
        """One result for each batch."""
        return [model.predict_step(batch, index) for index, batch in enumerate(dataloaders)]


def hardware_of(trainer: Any) -> Hardware:
    """`trainer` may be None, or one of Lightning's own."""
    strategy = getattr(trainer, "strategy", None)
    names = ("tensor_model", "pipeline_model", "expert_model", "context")
    sizes = (getattr(strategy, f"{name}_parallel_size", 1) for name in names)
    accelerator = getattr(trainer, "accelerator", "auto")
    accelerator = accelerator if isinstance(accelerator, str) else "auto"
    devices = getattr(trainer, "devices", getattr(trainer, "num_devices", 1))
    return Hardware(
        layout=Layout(*sizes),
        num_devices=_count_devices(devices) * getattr(trainer, "num_nodes", 1),
        device=_DEVICES[one_of(*_DEVICES)("trainer.accelerator", accelerator)],
        dtype=_dtype_of(getattr(trainer, "precision", None)),
    )


def fp8_recipe_of(trainer: Any) -> str | None:
    plugins = getattr(trainer, "plugins", None)
    for plugin in plugins if isinstance(plugins, list | tuple) else [plugins]:
        if plugin and getattr(plugin, "fp8", None):
            return str(plugin.fp8_recipe or MegatronMixedPrecision.fp8_recipe)
    return None


def _count_devices(devices: Any) -> int:
    if str(devices) in ("auto", "-1"):
        return max(1, torch.cuda.device_count())
    if str(devices).isdecimal():
        return int(devices)
    if isinstance(devices, list | tuple) and list(devices) == list(range(len(devices))):
        return len(devices)
    raise OptionError(
        f"trainer.devices must be a number, not {devices!r}; choose GPUs with CUDA_VISIBLE_DEVICES"
    )


def _dtype_of(precision: object) -> str:
    if precision is None:
        return "auto"
    bits = str(precision).removesuffix("-mixed").removesuffix("-true")
    return _DTYPES[one_of(*_DTYPES)("trainer.precision", bits)]
