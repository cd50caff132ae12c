"""The fields that vLLM adds to OpenAI's requests, and the ways of asking for a constraint."""

from typing import Any, Literal

from pydantic import Field

from megarun.errors import OptionError, refuse_unknown
from megarun.protocols.wire import Wire

_ANY_OBJECT = {"type": "object"}
# By vLLM's name, in `structured_outputs` or after `guided_`.
_CONSTRAINTS = {"json": "json_schema", "regex": "regex", "choice": "one_of", "grammar": "grammar"}


class SchemaFormat(Wire):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = Field(None, description="A schema is always enforced.")


class ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None

    def as_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return _ANY_OBJECT if self.type == "json_object" else None
        if self.json_schema is None:
            raise OptionError("response_format.json_schema is required")
        return self.json_schema.schema_


class VllmFields(Wire):
    """Those that are not options under the same name."""

    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] = Field({}, description="json, regex, choice or grammar.")
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    add_special_tokens: bool | None = None
    spaces_between_special_tokens: bool = Field(True, description="No effect: none is added.")
    use_beam_search: bool = Field(False, description="A search of width n.")
    prompt_logprobs: int | None = Field(None, ge=0)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: str | None = Field(None, min_length=1, max_length=256)

    def options_by_field(self) -> dict[str, tuple[str, Any]]:
        """The option that each given field stands for, and its value."""
        skips = self.skip_special_tokens
        schema = self.response_format.as_schema() if self.response_format else None
        fields = {
            "skip_special_tokens": ("keep_special_tokens", None if skips is None else not skips),
            "include_stop_str_in_output": ("keep_stop", self.include_stop_str_in_output),
            "response_format": ("json_schema", schema),
        }
        structured = {name: value for name, value in self.structured_outputs.items() if value}
        structured.pop("disable_fallback", None)  # there is no other backend to fall back on
        if structured.pop("json_object", None):
            fields["structured_outputs.json_object"] = "json_schema", _ANY_OBJECT
        refuse_unknown("field of structured_outputs", [n[:64] for n in structured], _CONSTRAINTS)
        for name, option in _CONSTRAINTS.items():
            fields[f"structured_outputs.{name}"] = option, self.structured_outputs.get(name)
            fields[f"guided_{name}"] = option, getattr(self, f"guided_{name}")
        return {field: pair for field, pair in fields.items() if pair[1] is not None}
