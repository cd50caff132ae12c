"""The chat layout of NeMo 1's fine-tuned models, which have marker strings but no template."""

import json

from megarun.checkpoint.saved_settings import SavedSettings
from megarun.text.chat_formats import ChatFormat, use_format
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

_MARKERS = {
    "system_turn_start": "<extra_id_0>",
    "turn_start": "<extra_id_1>",
    "end_of_turn": "\n",
    "end_of_name": "\n",
}
_LAYOUT = """\
{{- system_turn_start ~ 'System' ~ end_of_name }}
{{- messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\\n') }}
{{- end_of_turn }}
{%- for message in messages if message.role != 'system' %}
{{- turn_start ~ message.role | capitalize ~ end_of_name ~ message.content ~ end_of_turn }}
{%- endfor %}
{%- if add_generation_prompt %}{{ turn_start ~ 'Assistant' ~ end_of_name }}{% endif %}"""


def add_chat_layout(tokenizer: Tokenizer, settings: SavedSettings) -> None:
    """An answer ends at the marker that opens the next turn, if that is a token."""
    saved = {name: settings.get(str, f"data.chat_prompt_tokens.{name}") for name in _MARKERS}
    is_chat = any(saved.values()) and settings.get(bool, "data.chat") is not False
    if not is_chat or tokenizer.chat_template or isinstance(tokenizer, MissingTokenizer):
        return
    markers = _MARKERS | {name: text for name, text in saved.items() if text is not None}
    assignments = (
        f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} %}}\n"
        for name, text in markers.items()
    )
    use_format(tokenizer, ChatFormat("".join(assignments) + _LAYOUT, markers["turn_start"]))
