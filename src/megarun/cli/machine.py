"""The commands that examine this machine: `bench` and `doctor`."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megarun.cli.flags import Model, ModelFlags, with_shared_flags
from megarun.cli.terminal import inert, write, write_json
from megarun.errors import OptionError
from megarun.settings import Settings

if TYPE_CHECKING:
    from megarun.llm import LLM

_RANDOM_HELP = "Take MODEL as a shape, such as llama3-1b, llama3-8b, qwen3-30b-a3b or tiny."
_WORKLOAD_HELP = (
    "single, batch16 or prompt (the default on a CPU); request, crowd or scoring (on a GPU). "
    "long has 4,096 tokens of context, and copying alone has speculation. May be repeated."
)


@with_shared_flags
def bench(
    model: Model,
    *,
    random_weights: Annotated[bool, typer.Option("--random-weights", help=_RANDOM_HELP)] = False,
    workload: Annotated[list[str] | None, typer.Option(help=_WORKLOAD_HELP)] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Report the best of this many runs.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    flags: ModelFlags,
) -> None:
    """Time a model against this machine's memory bandwidth and matrix rate."""
    started_at = time.perf_counter()
    from megarun.jobs.bench import run_bench

    def load(settings: Settings) -> "LLM":
        own = replace(flags, settings=settings)
        return _load_shape(model, own) if random_weights else own.load(model)

    report = run_bench(load, flags.settings, workload or (), repeats, started_at)
    if as_json:
        write_json(report)
    else:
        write("\n".join(_lines(report)) + "\n")


def _load_shape(name: str, flags: ModelFlags) -> "LLM":
    from megarun.loader import load_shape

    if any(vars(flags.checkpoint).values()):
        raise OptionError(
            "--random-weights takes no flag about a checkpoint, such as --tokenizer or --set"
        )
    return load_shape(name, flags.settings)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    hardware, on_gpu = report["hardware"], report["peak_gpu_bytes"]
    yield f"Hardware          {hardware['name']}"
    yield f"Memory bandwidth  {hardware['bytes_per_second'] / 1e9:,.0f} GB/s"
    rate = hardware["flops_per_second"] / 1e9
    yield f"Matrix rate       {rate:,.0f} GFLOP/s in {hardware['arithmetic']}"
    yield f"Start-up          {report['startup_seconds']:.1f} s to the first token"
    gpu_note = f", and {on_gpu / 1e9:.1f} GB on the GPU with its cache" if on_gpu else ""
    yield f"Peak memory       {report['peak_host_bytes'] / 1e9:.2f} GB{gpu_note}"

    row = "{:9} {:33} {:>9} {:>11} {:>6} {:>9} {:>12}".format
    yield "\n" + row(
        "Workload", "Requests", "Tokens/s", "Limit", "Share", "Decoding", "First token"
    )
    for name, result in report["workloads"].items():
        first, decoding = result["first_token_seconds"], result["decoding_share_of_limit"]
        yield row(
            name,
            result["requests"],
            f"{result['tokens_per_second']:,.1f}",
            f"{result['limit_tokens_per_second']:,.1f}",
            f"{result['share_of_limit']:.0%}",
            "" if decoding is None else f"{decoding:.0%}",
            "" if first is None else f"{1000 * first:,.0f} ms",
        ).rstrip()
    if copying := report["workloads"].get("copying"):
        yield "\nDrafts            {accepted_tokens:,} of {drafted_tokens:,} accepted".format(
            **copying
        )


@with_shared_flags
def doctor(
    model: Annotated[str | None, typer.Argument(help="A checkpoint to check and time too.")] = None,
    *,
    flags: ModelFlags,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check that megarun runs right on this machine. Exits 1 if it does not."""
    from megarun.jobs.doctor import examine

    def load(settings: Settings) -> "LLM":
        return replace(flags, settings=settings).load(model or "")

    findings = []
    for finding in examine(flags.settings, load if model else None):
        findings.append(finding)
        if not as_json:
            remedy = f"\n{'':26}remedy: {finding.remedy}" if finding.remedy else ""
            print(
                inert(f"{finding.status:8}{finding.name:18}{finding.detail}{remedy}"),
                flush=True,
            )
    is_well = all(finding.status != "failed" for finding in findings)
    if as_json:
        write_json({"ok": is_well, "checks": [finding._asdict() for finding in findings]})
    if not is_well:
        raise typer.Exit(1)
