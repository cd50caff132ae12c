"""`megarun generate`."""

import json
import time
from typing import Annotated

import typer

from megarun.cli.flags import Model, ModelFlags, with_shared_flags
from megarun.cli.terminal import note, write
from megarun.options import Options


@with_shared_flags
def generate(
    model: Model,
    prompts: Annotated[list[str], typer.Argument(help="The texts to continue.")],
    *,
    chat: Annotated[bool, typer.Option("--chat", help="Ask through the chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one object a line.")] = False,
    options: Options,
    flags: ModelFlags,
) -> None:
    """Continue each prompt."""
    with flags.load(model) as llm:
        start = time.perf_counter()
        conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
        results = llm.chat(conversations, options) if chat else llm.generate(prompts, options)
        seconds = time.perf_counter() - start
    for result in results:
        for choice in result.choices:
            fields = {
                name: getattr(choice, name) for name in ("text", "token_ids", "finish_reason")
            }
            write((json.dumps(fields) if as_json else choice.text) + "\n")
    num_tokens = sum(len(choice.token_ids) for result in results for choice in result.choices)
    note(f"{num_tokens} tokens in {seconds:.1f} s: {num_tokens / seconds:.1f} tokens/s")
