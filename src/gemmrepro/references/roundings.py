"""The operators that put a simulated kernel's errors into a graph. Each takes fp64 and gives fp64."""

import math
from collections.abc import Sequence

import torch

UNIFORM = math.sqrt(12)  # the width of a uniform distribution whose deviation is 1
# For hashing a logarithm. The first keeps that of 1 from zero, and the second sets values apart that differ by an ulp.
_OFFSET, _SPREAD = 0.37, 1e7


def rounded(x: torch.Tensor, dtype: torch.dtype, scale: float | torch.Tensor, loudness: float) -> torch.Tensor:
    """A value that would overflow is left as it is. The verdict looks at what the reference itself does there."""
    if x.is_complex():
        return torch.view_as_complex(rounded(torch.view_as_real(x.resolve_conj()), dtype, scale, loudness))
    result = (x * scale).to(dtype).to(x.dtype).div_(scale)
    if dtype != torch.bfloat16:
        result = result.where(result.isfinite(), x)
    return result if loudness == 1 else x + (result - x).nan_to_num() * loudness


def held_in(number: float, dtype: torch.dtype) -> float:
    return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))


def quantised(x: torch.Tensor, dtype: torch.dtype, scale: float | torch.Tensor, loudness: float) -> torch.Tensor:
    """A kernel first scales values to fill an 8-bit format's short range."""
    largest = x.nan_to_num(0, 0, 0).abs().max().clamp_min(1e-100)
    return rounded(x, dtype, scale * torch.finfo(dtype).max / largest, loudness)


def _uniform(shape: Sequence[int], like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """In fp64, with a mean of 0 and a deviation of 1."""
    drawn = torch.rand(shape, generator=generator, device=generator.device, dtype=torch.float32)
    return drawn.sub_(0.5).mul_(UNIFORM).to(like.device, torch.float64)


def jittered(x: torch.Tensor, own: float, common: float, luck: float | torch.Tensor, salt: float) -> torch.Tensor:
    """Each element is moved by its `own` share of itself, and all by a `common` one. Both are deviations.

    The former is a hash of the element's size, so that equal values get equal errors. Zeros and infinities stay.
    """
    spread = x.abs().log_().add_(_OFFSET) * ((luck + salt) * _SPREAD)
    hashed = spread.frac_().abs_().nan_to_num_(0.5)  # between 0 and 1
    factors = hashed.mul_(own * UNIFORM).add_(1 + common * luck - own * UNIFORM / 2)
    return x * factors


def blurred(x: torch.Tensor, size: float | torch.Tensor, level: float, generator: torch.Generator) -> torch.Tensor:
    return x + _uniform(x.shape, x, generator).mul_(level) * size


def stretched(exact: torch.Tensor, noisy: torch.Tensor, times: float) -> torch.Tensor:
    """With so many times the noise."""
    return exact + (noisy - exact).nan_to_num(0, math.inf, -math.inf) * times


def with_slope(exact: torch.Tensor, above: torch.Tensor, below: torch.Tensor, times: float) -> torch.Tensor:
    """The other two are the same function of arguments that were `stretched` so many times, either way."""
    return exact + (above - below).nan_to_num(0, math.inf, -math.inf) / (2 * times)


def squared_over(x: torch.Tensor, sizes: torch.Tensor, level: float) -> torch.Tensor:
    """With its sign."""
    return (x * x.abs() / sizes * level).nan_to_num(0, 0, 0)


def with_noise_of_usual_size(x: torch.Tensor, level: float, generator: torch.Generator) -> torch.Tensor:
    usual = x.nan_to_num(0, 0, 0).square().mean(tuple(range(2, x.ndim)), keepdim=True).sqrt()
    return blurred(x, usual, level, generator)


def usual_size_of_filters(x: torch.Tensor) -> torch.Tensor:
    """For each tap, going by all the filters of its two channels. Its own filter may be zero, and yet have noise."""
    squares, taps = x.nan_to_num(0, 0, 0).square(), tuple(range(2, x.ndim))
    by_output, by_input = (squares.mean((axis, *taps), keepdim=True) for axis in (1, 0))
    # The mean square is taken to be a factor for the output channel times one for the input channel.
    return (by_output / squares.mean() * by_input).nan_to_num(0).sqrt().expand_as(x)


def with_noisy_total(
    x: torch.Tensor,
    scores: torch.Tensor,
    axis: int,
    is_softmax: bool,
    of_sum: float,
    of_scores: float,
    luck: float | torch.Tensor,
) -> torch.Tensor:
    """A row shares the error of its sum. A kernel that keeps the sum's logarithm also has the error of that."""
    largest = scores.amax(axis, keepdim=True).abs().nan_to_num(0, 0, 0)
    share = jittered(largest + 1, 1, 0, luck, 5) / (largest + 1) - 1
    error = share * (of_sum + of_scores * largest).clamp_max(0.5)
    return x * (1 + error) if is_softmax else x + error
