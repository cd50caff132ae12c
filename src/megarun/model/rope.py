"""Rotary position embeddings (RoPE), and the ways of stretching them over a longer context."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float = 8.0
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0
    original_length: int = 8192


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    whole_dims: bool = True  # round the ramp's ends outwards


@dataclass(frozen=True)
class LongRopeScaling:
    """Each frequency has a divisor. All of a sequence's tokens take the long ones, or none does."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]  # for a sequence of more than `original_length` tokens
    original_length: int


Scaling = LinearScaling | Llama3Scaling | YarnScaling


@dataclass(frozen=True)
class Rotary:
    """The first `num_dims` of each head rotate, dim i together with dim i + num_dims / 2.

    A checkpoint that pairs neighbours instead has its rows reordered as they are read.
    """

    num_dims: int
    base: float = 10000.0
    scaling: Scaling | LongRopeScaling | None = None
    amplitude: float = 1.0  # multiplies the cosines and sines
    # A model that saved its frequencies rounded was also trained with them rounded.
    saved_frequencies: tuple[float, ...] | None = None
    num_turning: int | None = None  # of the pairs, the fastest; the others stand still
    lag: int = 0  # a token rotates as one this many places before it does

    def frequencies(self) -> Tensor:
        """Radians per position, fp32 [num_dims / 2]. LongRoPE has a short row and a long one."""
        if isinstance(scaling := self.scaling, LongRopeScaling):
            factors = torch.tensor([scaling.short_factors, scaling.long_factors])
            exponents = torch.arange(0, self.num_dims, 2).float() / self.num_dims
            return (factors * self.base**exponents).reciprocal()
        if self.saved_frequencies is None:
            plain = 1.0 / self.base ** (torch.arange(0, self.num_dims, 2).float() / self.num_dims)
        else:
            plain = torch.tensor(self.saved_frequencies, dtype=torch.float32)
        if self.num_turning is not None:
            plain[self.num_turning :] = 0
        if scaling is None:
            return plain
        kept = self._unscaled_share(plain, scaling)
        return plain * kept + plain / scaling.factor * (1 - kept)

    def describe(self) -> dict[str, Any]:
        """Without whatever leaves it a plain rotation."""
        values = vars(self) | {"scaling": None, "saved_frequencies": None}
        if isinstance(self.scaling, LongRopeScaling):
            short, long, length = vars(self.scaling).values()
            values |= {"scaling": "longrope", "original_length": length}
            values |= {"short_factors": list(short), "long_factors": list(long)}
        elif self.scaling and self.scaling.factor != 1:
            kind = type(self.scaling).__name__.removesuffix("Scaling").lower()
            values |= {"scaling": kind, **vars(self.scaling)}
        if self.amplitude == 1:
            del values["amplitude"]
        if self.saved_frequencies:
            plain = Rotary(self.num_dims, self.base).frequencies()
            if not torch.tensor(self.saved_frequencies).allclose(plain, rtol=2e-7, atol=0):
                values["saved_frequencies"] = list(self.saved_frequencies)
        return values

    def _unscaled_share(self, plain: Tensor, scaling: Scaling) -> Tensor:
        match scaling:
            case LinearScaling():
                return torch.zeros_like(plain)
            case Llama3Scaling(_, low, high, original_length):
                turns = plain * original_length / math.tau
                return ((turns - low) / (high - low or 1e-9)).clamp(0, 1)
            case YarnScaling(_, original_length, beta_fast, beta_slow, whole_dims):
                dims_per_e_fold = self.num_dims / (2 * math.log(self.base))
                first, last = (
                    dims_per_e_fold * math.log(original_length / (math.tau * turns))
                    for turns in (beta_fast, beta_slow)
                )
                if whole_dims:
                    first, last = math.floor(first), math.ceil(last)
                first, last = max(first, 0), min(last, self.num_dims - 1)
                return 1 - ((torch.arange(len(plain)) - first) / (last - first or 1e-3)).clamp(0, 1)


def yarn_amplitude(factor: float, strength: float = 1.0) -> float:
    return 0.1 * strength * math.log(factor) + 1 if factor > 1 else 1.0
