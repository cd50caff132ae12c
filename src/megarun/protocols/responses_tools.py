"""The tools of OpenAI's Responses, as the plain functions that a chat template takes."""

import reprlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

from megarun.errors import OptionError
from megarun.fields import invalid
from megarun.options import Options
from megarun.protocols.replies import Json
from megarun.protocols.translation import function_tool
from megarun.text.grammars import GrammarWriter
from megarun.text.masks import Grammar, Vocabulary
from megarun.text.tokenizer import SpecialTokens, Tokenizer

# Clients offer these unasked, and a model may always leave a tool unused.
_HOSTED = ("web_search", "image_generation", "tool_search")
_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_SYNTAXES = {"lark": "grammar", "regex": "regex"}


@dataclass(frozen=True)
class OfferedTool:
    given: Json
    namespace: Json | None = None

    @property
    def is_custom(self) -> bool:
        """It takes free text, which the model writes as the one argument `input`."""
        return bool(self.given["type"] == "custom")

    @property
    def names(self) -> Json:
        """As the items of a reply give them."""
        inside = {"namespace": self.namespace["name"]} if self.namespace else {}
        return {"name": self.given["name"], **inside}

    def as_function(self, name: str) -> Json:
        notes = [(self.namespace or {}).get("description"), self.given.get("description")]
        if syntax := self._syntax():
            notes.append(f"The input must match this {syntax[0]}:\n{syntax[1]}")
        description = "\n\n".join(str(note) for note in notes if note) or notes[1]
        own = {"parameters": _INPUT} if self.is_custom else {}
        return function_tool(self.given | own | {"name": name, "description": description})

    def grammar(self, tokenizer: Tokenizer) -> Grammar | None:
        """Over the bytes of a custom tool's input."""
        if not (syntax := self._syntax()):
            return None
        writer, constraint = GrammarWriter(SpecialTokens(tokenizer)), dict[str, Any]([syntax])
        source = writer.source(writer.answer(Options(**constraint)))
        grammar = Grammar(f"the format of {self.given['name']!r}", source, Vocabulary.of_bytes())
        grammar.matcher()
        return grammar

    def _syntax(self) -> tuple[str, str] | None:
        match self.given.get("format") if self.is_custom else None:
            case None | {"type": "text"}:
                return None
            case {"type": "grammar", "syntax": "lark" | "regex" as syntax, "definition": str(text)}:
                return _SYNTAXES[syntax], text
            case other:
                raise invalid("tools: a format", other, "text, or a grammar in lark or regex")


def offered_tools(tools: list[Json]) -> dict[str, OfferedTool]:
    """By the name that the model sees. That has the namespace only if it must."""
    offered = []
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(), "tools": list(members)}:
                offered += [OfferedTool(_checked(member), tool) for member in members]
            case {"type": str(kind)} if kind.startswith(_HOSTED):
                pass
            case _:
                offered.append(OfferedTool(_checked(tool)))
    counts, by_name = Counter(tool.given["name"] for tool in offered), {}
    for each in offered:
        name = each.given["name"]
        if each.namespace and counts[name] > 1:
            name = f"{each.namespace['name']}__{name}"
        if name in by_name:
            raise OptionError(f"tools has two functions named {name!r}")
        by_name[name] = each
    return by_name


def name_for_model(tools: dict[str, OfferedTool], item: Json) -> str:
    """Of the tool that a call or a choice names."""
    qualified = f"{item.get('namespace')}__{item['name']}"
    return qualified if item.get("namespace") and qualified in tools else str(item["name"])


def _checked(tool: Any) -> Json:
    kind = tool.get("type") if isinstance(tool, dict) else None
    if kind not in ("function", "custom"):
        raise OptionError(f"tools: the type {reprlib.repr(kind)} is not supported")
    if not isinstance(tool.get("name"), str):
        raise invalid("each of tools", tool, "a function with a name")
    return dict(tool)
