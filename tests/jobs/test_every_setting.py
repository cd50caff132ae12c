"""A field that is added to a config reaches `verify` and `export` by itself, or this fails."""

from dataclasses import fields, is_dataclass, replace
from enum import Enum

import pytest

from megarun.checkpoint.huggingface.config import to_model_config
from megarun.checkpoint.huggingface.equivalent import NoEquivalentError, find_equivalent
from megarun.errors import CheckpointError
from megarun.model.config import find_differences
from megarun.model.layers.base import SublayerConfig
from support import models

# These two have a twin, so that their exports are tried.
_GATED = replace(models.ATTENTION, qk_norm=True, output_gate=True)
ARCHITECTURES = (
    models.ARCHITECTURES
    | models.FRONTIER
    | {
        "longrope": models.LONG_ROPE,
        "mamba": replace(
            models.LLAMA, layers=((models.MAMBA,), (replace(models.ATTENTION, rotary=None),))
        ),
        "delta-net": replace(
            models.LLAMA, layers=((models.DELTA_NET, models.MLP), (_GATED, models.MLP))
        ),
    }
)

# Whatever their value, the maths is the same.
WITHOUT_EFFECT = {"context_length", "dense_size", "mtp_layers"}
IF_ABSENT = {
    "scaling": [],
    "saved_frequencies": [],
    "rotary": [],
    "indexer": [],
    "streams": [],
    "projection_scales": [(1.0, 2.0, 3.0, 4.0, 5.0)],
    "window": [7],
    "alibi_slopes": [],
}


def other_values(name, value):
    if value is None:
        return IF_ABSENT.get(name, [3])
    if isinstance(value, tuple):
        return [value[::-1]]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, Enum):
        return [next(other for other in type(value) if other != value)]
    return [other for other in (value * 2 or 2, value - 1) if other]


def variants(owner):
    """Each field's name, and `owner` with another value in that field."""
    if isinstance(owner, tuple):
        for index, item in enumerate(owner):
            for name, changed in variants(item):
                yield name, (*owner[:index], changed, *owner[index + 1 :])
        return
    for field in fields(owner):
        value = getattr(owner, field.name)
        if is_dataclass(value) or field.name == "layers":
            changes = variants(value)
        else:
            changes = ((field.name, other) for other in other_values(field.name, value))
        for name, changed in changes:
            try:
                yield name, replace(owner, **{field.name: changed})
            except CheckpointError:  # an impossible model
                continue


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_field_is_compared_and_exported_or_refused(architecture):
    config = ARCHITECTURES[architecture]
    for name, changed in variants(config):
        if name in WITHOUT_EFFECT:
            continue
        assert find_differences(config, changed), name
        try:
            exported = to_model_config(find_equivalent(changed), changed.vocab_size)
        except NoEquivalentError:
            continue
        assert find_differences(config, exported), name


def test_every_kind_of_sublayer_is_among_the_architectures():
    def kinds(base):
        return {leaf for kind in base.__subclasses__() for leaf in kinds(kind)} or {base}

    used = {type(each) for config in ARCHITECTURES.values() for each in config.sublayers()}
    assert kinds(SublayerConfig) <= used
