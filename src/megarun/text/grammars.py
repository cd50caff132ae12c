"""Writes llguidance's grammars, and refuses what it could not compile quickly."""

import json
import re
from decimal import Decimal
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from megarun.errors import OptionError
from megarun.options import Options
from megarun.text.markup import Markup
from megarun.text.schemas import enforceable
from megarun.text.tokenizer import SpecialTokens

MAX_SUBSCHEMAS = 5000
MAX_RULES = 1000
MAX_MULTIPLE = 10_000  # of its digits as a whole number: each remainder is a state

ANY_TEXT = "/(?s:.*)/"
# With free white space, a weak model can write it for ever. This also keeps out `lenient`.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_RULE = re.compile(r"^[ \t]*[?!]?[A-Za-z_][^:\n]*:", re.MULTILINE)


class GrammarWriter:
    """Each method gives an expression in Lark, and keeps the rules that it refers to."""

    def __init__(self, special: SpecialTokens) -> None:
        self._special = special
        self._rules: list[str] = []
        self._parts: list[dict[str, Any]] = []
        self._num_subschemas = 0

    def source(self, start: str) -> str:
        # Forcing needs the model's own way to tokenise, which the engine does not have.
        lark = "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._parts]})

    def rule(self, body: str, attributes: str = "", name: str = "") -> str:
        name = name or f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def literal(self, markup: str) -> str:
        """An end token is left out, since the engine ends the answer itself."""
        return " ".join(
            _quoted(part) if isinstance(part, str) else f"<[{part}]>"
            for part in self._special.split(markup)
            if part not in self._special.end_ids
        )

    def up_to(self, markup: str, text: str = ANY_TEXT) -> str:
        """`text` as far as the first `markup`, and that too."""
        first, *others = self._special.split(markup)
        if isinstance(first, int):
            return f"{text} {self.literal(markup)}"
        if others:  # the special token ends it, and the text before that may be common
            return self.followed_by(text, markup)
        return self.rule(f"{text} {_quoted(first)}", "[lazy]")

    def followed_by(self, text: str, markup: str) -> str:
        """One lexeme, since the lexer never goes back to find where `text` ended."""
        first = next(iter(self._special.split(markup)))
        start = first if isinstance(first, str) else ""
        name = self.rule(f"({text}) {_quoted(start)}", name=f"TEXT{len(self._rules)}")
        return f"{name} {self.literal(markup.removeprefix(start))}"

    def answer_in(self, form: Markup, answer: str) -> str:
        ending = self.literal(form.answer_end)
        return f"{self.literal(form.answer)} {answer} {f'({ending})?' if ending else ''}"

    def one_of(self, texts: Any) -> str:
        name = f"CHOICE{len(self._rules)}"
        self._rules.append(f"{name}: {' | '.join(map(_quoted, texts))}")
        return name

    def json(self, name: str, schema: Any) -> str:
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise OptionError(f"{name} has a schema that is not an object")
        self.check_size(name, schema)
        try:
            schema = enforceable(schema)
        except RecursionError:
            raise OptionError(f"{name} is nested too deeply") from None
        if schema is False:
            raise OptionError(f"{name} has a schema that nothing fits")
        return self._part(json_schema=schema | {"x-guidance": _JSON_STYLE})

    def answer(self, options: Options) -> str:
        """For the one constraint that `options` have."""
        if options.json_schema:
            return self.json("json_schema", json.loads(options.json_schema))
        if options.regex:
            return self._part(lark_grammar=f"start: /{regex_to_lark(options.regex, 'd')}/")
        return self._lark(options.grammar) if options.grammar else self.one_of(options.one_of)

    def _lark(self, grammar: str) -> str:
        if (count := len(_RULE.findall(grammar))) > MAX_RULES:
            raise OptionError(f"grammar has {count:,} rules, and the most is {MAX_RULES:,}")
        try:
            lark = any_to_lark(grammar)
            decode = json.JSONDecoder().raw_decode
            schemas = [decode(lark, at.end())[0] for at in re.finditer(r"%json\s*(?=\{)", lark)]
        except Exception as error:  # the converter raises bare exceptions
            raise OptionError(f"grammar is neither Lark nor GBNF: {str(error)[:200]}") from error
        for schema in schemas:
            self.check_size("grammar", schema)
        return self._part(lark_grammar=lark)

    def _part(self, **grammar: Any) -> str:
        self._parts.append({"name": f"part{len(self._parts)}", **grammar})
        return f"@{self._parts[-1]['name']}"

    def check_size(self, name: str, schema: Any, is_counted: bool = True) -> None:
        unseen, before = [schema], self._num_subschemas
        while unseen:
            value = unseen.pop()
            self._num_subschemas += isinstance(value, dict | bool)
            if self._num_subschemas > MAX_SUBSCHEMAS:
                raise OptionError(
                    f"{name} is too large: it has over {MAX_SUBSCHEMAS:,} properties and other "
                    "subschemas"
                )
            if isinstance(value, dict):
                _check_multiple(name, value.get("multipleOf"))
                flags = ("additionalProperties", "nullable", "default")
                unseen += [v for k, v in value.items() if k not in flags or type(v) is not bool]
            elif isinstance(value, list):
                unseen += value
        if not is_counted:
            self._num_subschemas = before


def _check_multiple(name: str, multiple: Any) -> None:
    if type(multiple) in (int, float):
        digits = format(Decimal(repr(abs(multiple))).normalize(), "f").replace(".", "")
        if not digits.isdecimal() or int(digits) > MAX_MULTIPLE:  # 1e999 is read as infinity
            raise OptionError(
                f"{name} cannot be enforced: multipleOf is {multiple}, and its digits may come "
                f"to {MAX_MULTIPLE:,} at most"
            )


def _quoted(text: str) -> str:
    return json.dumps(text)
