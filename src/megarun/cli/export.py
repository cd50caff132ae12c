"""`megarun export`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from megarun.cli.flags import CheckpointFlags, Model, with_shared_flags
from megarun.cli.terminal import note
from megarun.settings import Settings
from megarun.util.fields import number
from megarun.util.progress import progress_bar


@with_shared_flags
def export(
    model: Model,
    out_dir: Annotated[Path, typer.Argument(help="A new or empty folder.", show_default=False)],
    *,
    dtype: Annotated[
        str, typer.Option(help="bfloat16, float16 or float32; auto rounds nothing.")
    ] = "auto",
    max_shard_gb: Annotated[float, typer.Option(help="Most gigabytes in one file.")] = 5,
    flags: CheckpointFlags,
) -> None:
    """Write a Hugging Face folder that transformers loads."""
    from megarun.execution.devices import chosen_dtype
    from megarun.jobs.export.folder import export_checkpoint

    chosen = chosen_dtype(Settings(dtype=dtype))
    max_shard_bytes = int(number(1e-9, 1e9)("max_shard_gb", max_shard_gb) * 1e9)
    checkpoint = flags.open(model)
    # A scheduler ends jobs with SIGTERM, which would otherwise leave the draft on the disk.
    previous = signal.signal(signal.SIGTERM, lambda signum, frame: sys.exit(128 + signum))
    try:
        with progress_bar("Exporting", checkpoint.num_parameters) as advance:
            architecture = export_checkpoint(
                checkpoint, out_dir, dtype=chosen, max_shard_bytes=max_shard_bytes, advance=advance
            )
    finally:
        signal.signal(signal.SIGTERM, previous)
    note(f"Wrote a {architecture} to {out_dir}")
