"""`megarun export`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from megarun.cli.flags import CheckpointFlags, Model, output_path, with_shared_flags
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
    out_dir = output_path(out_dir)
    checkpoint = flags.open(model)
    # A scheduler or a closed terminal would otherwise leave the draft on the disk.
    previous = {
        each: signal.signal(each, lambda signum, frame: sys.exit(128 + signum))
        for each in signal.Signals
        if each.name in ("SIGTERM", "SIGHUP") and signal.getsignal(each) != signal.SIG_IGN
    }
    try:
        with progress_bar("Exporting", checkpoint.num_parameters) as advance:
            architecture = export_checkpoint(
                checkpoint, out_dir, dtype=chosen, max_shard_bytes=max_shard_bytes, advance=advance
            )
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)
    note(f"Wrote {checkpoint.version} as a {architecture} to {out_dir}")
