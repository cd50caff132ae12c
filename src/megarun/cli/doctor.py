"""`megarun doctor`."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from megarun.cli.flags import ModelFlags, with_shared_flags
from megarun.cli.terminal import inert
from megarun.settings import Settings

if TYPE_CHECKING:
    from megarun.llm import LLM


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
        print(json.dumps({"ok": is_well, "checks": [finding._asdict() for finding in findings]}))
    if not is_well:
        raise typer.Exit(1)
