"""Tokenizers that run on the `tokenizers` library, set up as they were in training."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tokenizers

from megarun.text import tokenizer_config, tokenizer_json
from megarun.text.tokenizer import Tokenizer, TokenizerSpec
from megarun.text.tokenizer_config import END_OF_TEXT, AddedToken, Companions
from megarun.text.tokenizer_json import BYTE_OF_LETTER, Definition


class Backend:
    """One interface to the library, whose own changed in 1.0."""

    def __init__(self, definition: str, splits_special_tokens: bool = False) -> None:
        built = tokenizers.Tokenizer.from_str(definition)
        self._options: dict[str, bool] = {}
        # The batch calls, unlike the single one, let other threads run meanwhile.
        if hasattr(built, "compile"):
            built = built.compile()
            self._encode_batch = built.encode_batch
            self._options["encode_special_tokens"] = splits_special_tokens
        else:
            self._encode_batch = built.encode_batch_fast
            built.encode_special_tokens = splits_special_tokens
        self.decode, self.id_to_token = built.decode, built.id_to_token

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        options = self._options | {"add_special_tokens": add_special_tokens}
        return list(self._encode_batch([text], **options)[0].ids)


class HuggingFaceTokenizer(Tokenizer):
    rebuild: Callable[[], Tokenizer] | None = None

    def __init__(
        self,
        definition: Definition,
        kind: str,
        spec: TokenizerSpec,
        saved: Companions,
        has_own_ends: bool = True,  # else `add_bos_token` and `add_eos_token` say what to add
    ) -> None:
        self.kind = kind
        added = _AddedTokens(definition)
        for token_id, token in saved.added_tokens.items():
            is_superseded = "added_tokens_decoder" not in saved.settings and token in added
            if not is_superseded and added.add(token) != token_id:
                raise ValueError(f"the added token {token['content']!r} cannot have id {token_id}")
        in_files = {text for text in saved.default_tokens if text in added.ids}
        roles = {role: token["content"] for role, token in saved.named_tokens.items()}
        if not roles and END_OF_TEXT in added.ids:  # GPT-2's own files name no token
            roles = dict.fromkeys(("bos_token", "eos_token"), END_OF_TEXT)
        others = [{"content": text, "special": True} for text in roles.values()]
        others += [{"content": text, "special": True} for text in spec.all_added_tokens]
        for group in (saved.special_tokens(), others):
            # Of a token that is named twice, the later flags count.
            for token in [token for token in group if token not in added]:
                added.add(token)
        if saved.resets_special_tokens:
            for token in saved.special_tokens():
                added.add({"content": token["content"], "special": True})
        for text in roles.values():
            added.by_content[text]["special"] = True
        roles.update(spec.roles)

        listed = list(added.by_content.values())
        definition = definition | {"added_tokens": listed, "truncation": None, "padding": None}
        if not has_own_ends:
            ends = [
                [(roles[role], added.ids[roles[role]])]
                if role in roles and saved.settings.get(f"add_{role}")
                else []
                for role in ("bos_token", "eos_token")
            ]
            definition["post_processor"] = tokenizer_json.surrounding(*ends)
        self.splits_special_tokens = bool(saved.settings.get("split_special_tokens"))
        self.definition = json.dumps(definition)
        self._backend = Backend(self.definition, self.splits_special_tokens)
        self._added_ids = frozenset(token["id"] for token in listed)
        self.is_byte_level = '"ByteLevel"' in json.dumps(definition["decoder"])
        self.vocab_size = max(added.ids.values()) + 1
        # A class makes up tokens that its files lack, for which no row was ever trained.
        made_up = set(saved.default_tokens) - in_files
        self._num_trained = max(i for text, i in added.ids.items() if text not in made_up) + 1
        self.special_ids = frozenset(token["id"] for token in listed if token["special"])
        self._assign_roles({role: added.ids[text] for role, text in roles.items()})

    def real_rows(self, num_rows: int) -> int:
        return min(num_rows, self._num_trained)

    def under_transformers_5(self) -> Tokenizer:
        return self.rebuild() if self.rebuild else self

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._backend.encode(text, add_special_tokens)

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=False))

    def _piece(self, token_id: int) -> str:
        return self._backend.id_to_token(token_id) or ""

    def _bytes(self, token_id: int) -> bytes:
        piece = self._piece(token_id)
        if token_id in self._added_ids:
            return piece.encode()
        if self.is_byte_level and set(piece) <= BYTE_OF_LETTER.keys():
            return bytes(BYTE_OF_LETTER[letter] for letter in piece)
        return super()._bytes(token_id)


class _AddedTokens:
    """As in the library, one keeps the id that the vocabulary has for it, or takes the next."""

    def __init__(self, definition: Definition) -> None:
        vocabulary = definition["model"]["vocab"]
        if isinstance(vocabulary, list):
            vocabulary = {piece: token_id for token_id, (piece, _) in enumerate(vocabulary)}
        self.ids: dict[str, int] = dict(vocabulary)
        self.by_content: dict[str, AddedToken] = {}
        self._next_id = len(vocabulary)
        for token in definition.get("added_tokens") or ():
            self.add(token)

    def __contains__(self, token: AddedToken) -> bool:
        return token["content"] in self.by_content

    def add(self, token: AddedToken) -> int:
        """One that is there already gets the new flags."""
        token_id = self.ids.setdefault(token["content"], self._next_id)
        self._next_id = max(self._next_id, token_id + 1)
        self.by_content[token["content"]] = tokenizer_json.added_token(token_id, token)
        return token_id


def read_tokenizer_json(data: bytes, spec: TokenizerSpec, saved: Companions) -> Tokenizer:
    def rebuild() -> Tokenizer:
        full = tokenizer_config.with_default_tokens(saved, name)
        rebuilt = tokenizer_config.rebuilt(json.loads(data), name, full)
        return HuggingFaceTokenizer(rebuilt, "Hugging Face", spec, full)

    definition = json.loads(data)
    name = tokenizer_config.choose_class(saved, definition)
    if saved.is_from_transformers_5:
        return rebuild()

    named = tokenizer_config.with_roles_of_class(saved, name, _AddedTokens(definition).ids)
    has_own_ends = not tokenizer_config.states_own_ends(saved)
    if not has_own_ends:
        named = replace(named, settings={"add_bos_token": True, **named.settings})
    tokenizer = HuggingFaceTokenizer(definition, "Hugging Face", spec, named, has_own_ends)
    tokenizer.rebuild = rebuild
    return tokenizer


def read_gpt2_bpe(
    vocabulary: bytes, merges: bytes, spec: TokenizerSpec, saved: Companions
) -> Tokenizer:
    lines = merges.decode("utf-8-sig").splitlines()
    pairs = [tuple(line.split()) for line in lines if line.strip() and line[:8] != "#version"]
    # How text is split into words is in neither file, but in the class that reads them.
    name = tokenizer_config.choose_class(saved)
    name = saved.class_name if name == tokenizer_config.PLAIN else name
    if name not in ("", tokenizer_config.GPT2, tokenizer_config.QWEN2):
        raise ValueError(f"{name} is supported only with its tokenizer.json")
    ids = json.loads(vocabulary)
    if saved.is_from_transformers_5:
        saved = tokenizer_config.with_default_tokens(saved, name)
    else:
        saved = tokenizer_config.with_roles_of_class(saved, name, ids)
    bare = tokenizer_json.definition_of(tokenizer_json.bpe(ids, pairs))
    definition = tokenizer_config.rebuilt(bare, name or tokenizer_config.GPT2, saved)
    return HuggingFaceTokenizer(definition, "GPT-2 BPE", spec, saved, has_own_ends=False)


def read_sentencepiece(model: bytes, spec: TokenizerSpec, saved: Companions) -> Tokenizer:
    """With a class of transformers beside it, the model treats spaces as that class says."""
    from megarun.text.sentencepiece import SentencePieceTokenizer, parse_model

    name = tokenizer_config.choose_class(saved)
    if name not in (
        tokenizer_config.LLAMA,
        tokenizer_config.GEMMA,
        tokenizer_config.PLAIN,
        "PreTrainedTokenizer",
    ):
        return SentencePieceTokenizer(model, spec, saved)

    proto = parse_model(model)
    if saved.is_from_transformers_5:
        return _convert_sentencepiece(proto, name, spec, saved, may_rebuild=True)

    named = saved
    if name in (tokenizer_config.LLAMA, tokenizer_config.GEMMA):  # transformers 4's default
        named = replace(saved, settings={"add_bos_token": True, **saved.settings})
    tokenizer = _convert_sentencepiece(proto, name, spec, named, may_rebuild=False)
    tokenizer.rebuild = partial(_convert_sentencepiece, proto, name, spec, saved, may_rebuild=True)
    return tokenizer


def _convert_sentencepiece(
    proto: Any, name: str, spec: TokenizerSpec, saved: Companions, may_rebuild: bool
) -> HuggingFaceTokenizer:
    definition = tokenizer_json.from_sentencepiece(proto, saved.settings.get("legacy", True))
    has_own_rules = (
        name in (tokenizer_config.LLAMA, tokenizer_config.GEMMA) and "merges" in definition["model"]
    )
    is_rebuilt = may_rebuild and has_own_rules

    kinds = (tokenizer_json.CONTROL, *([tokenizer_json.USER_DEFINED] if is_rebuilt else []))
    if "extra_special_tokens" not in saved.settings:  # a list of its own takes their place
        definition["added_tokens"] = _pieces_of(proto, kinds)

    roles_class = name if has_own_rules else tokenizer_config.LLAMA
    if may_rebuild:
        saved = tokenizer_config.with_default_tokens(saved, roles_class)
    else:
        saved = tokenizer_config.with_roles_of_class(
            saved, roles_class, {p.piece for p in proto.pieces}
        )

    if is_rebuilt:
        definition["model"]["merges"] = tokenizer_json.derive_merges(definition["model"]["vocab"])
        definition = tokenizer_config.rebuilt(definition, name, saved)
    else:
        plain = {i: token | {"normalized": False} for i, token in saved.added_tokens.items()}
        saved = replace(saved, settings={**saved.settings, "added_tokens_decoder": plain})
    return HuggingFaceTokenizer(definition, "SentencePiece", spec, saved, has_own_ends=False)


def _pieces_of(proto: Any, kinds: Sequence[int]) -> list[AddedToken]:
    return [
        {
            "content": piece.piece,
            "normalized": False,
            "special": piece.type == tokenizer_json.CONTROL,
        }
        for piece in proto.pieces
        if piece.type in kinds
    ]
