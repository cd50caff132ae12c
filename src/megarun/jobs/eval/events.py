"""TensorBoard events, for curves beside the trainer's own."""

import re
from importlib.util import find_spec
from pathlib import Path

from megarun.errors import OptionError
from megarun.jobs.eval.results import Row, by_run, metrics_of

_SUFFIX = ".megarun"


def require_writer() -> None:
    if not find_spec("tensorboardX"):
        raise OptionError("--tensorboard needs an extra; add it with: pip install 'megarun[eval]'")


def write_events(folder: Path, rows: list[Row]) -> None:
    """Replaces earlier ones, so that no save has two points."""
    from tensorboardX import SummaryWriter

    for old in folder.glob(f"*/events.out.tfevents.*{_SUFFIX}"):
        old.unlink()
    metrics = metrics_of(rows, ("loss", "perplexity", "bits_per_byte"))
    for name, own_rows in by_run(rows).items():
        place = folder / re.sub(r"[^\w.=+-]", "_", name)
        with SummaryWriter(str(place), filename_suffix=_SUFFIX) as writer:
            for row in own_rows:
                for metric in metrics:
                    if (value := metric.of(row)) is not None:
                        tag = re.sub(r"[^\w./-]", "_", f"{metric.name}/{metric.field}")
                        writer.add_scalar(tag, value, row["iteration"] or 0)
