"""`--help` has a command's common flags and an example, and `--help-all` every flag."""

from copy import copy
from typing import Any

from typer.core import TyperCommand

_MODEL = "--tokenizer --device --dtype --tp"
_SAMPLING = "--max-tokens --temperature --seed"
# Each command's example, and its common flags. One that is not here shows them all.
_SHORT = {
    "generate": ('runs/llama "Paris is" --max-tokens 20', f"--chat --json {_SAMPLING} {_MODEL}"),
    "chat": ('runs/llama --system "Be brief."', f"--system {_SAMPLING} {_MODEL}"),
    "score": ('runs/llama "Paris is in Spain." book.txt', f"--context --json {_MODEL}"),
    "batch": (
        "runs/llama in.jsonl out.jsonl",
        "--task --chat --overwrite --max-tokens --temperature --device --tp --dp",
    ),
    "eval": (
        "runs/llama --data valid_text_document --out llama-eval",
        f"--data --prompts --tasks --out --iterations --watch {_MODEL}",
    ),
    "audit": ("runs/llama rollouts.jsonl", f"--threshold --temperature --json {_MODEL}"),
    "serve": (
        "runs/llama --tp 2 --follow",
        f"--host --port --name --api-key --follow --max-length {_MODEL}",
    ),
    "bench": ("runs/llama --workload single", f"--workload --random-weights --json {_MODEL}"),
    "doctor": ("runs/llama", _MODEL),
}


class ShortHelp(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if self.name in _SHORT and "--help-all" not in args:
            example, common = _SHORT[str(self.name)]
            self.epilog = f"Example: megarun {self.name} {example}\n\n--help-all shows every flag."
            ctx.meta["shown flags"] = set(common.split())
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        shown = copy(self)
        if common := ctx.meta.get("shown flags"):
            shown.params = [
                copy(each)
                for each in self.params
                if each.param_type_name == "argument" or common.intersection(each.opts)
            ]
            for each in shown.params:
                vars(each)["rich_help_panel"] = None
        TyperCommand.format_help(shown, ctx, formatter)
