"""The architecture and training options of each sampler."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from jaxdip.errors import SamplingError, format_suggestion
from jaxdip.sampling.transforms import TRANSFORMS
from jaxdip.unweighting.trials import validate_count

# The function ψ(w, p, array module) of each loss. The loss's gradient is -⟨ψ ∇log q⟩, where q is the sampler's density
# and w = |f| / (q ∫|f|). The comments give the losses.
LOSSES: dict[str, Callable[[Any, Any, Any], Any]] = {
    "kl": lambda w, p, xp: w,  # ⟨w log w⟩
    "chi2": lambda w, p, xp: w * w,  # ⟨w²⟩
    "exponential": lambda w, p, xp: w * xp.log(w + 1e-30),  # ⟨w log² w⟩ / 2
    "tail": lambda w, p, xp: w**p,  # ⟨w^p⟩ / (p - 1), where the option `focus` determines p
    "reverse_kl": lambda w, p, xp: xp.log(w + 1e-3),  # -⟨log w⟩, regularised where f vanishes
}


def validate_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Raise SamplingError unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise SamplingError(
            f"Unknown {name} {value!r}: choose from {', '.join(choices)}.{format_suggestion(str(value), choices)}"
        )


@dataclass(frozen=True, kw_only=True)
class VegasOptions:
    """Options for the VEGAS grid of `integrate`, used alone or as the base of a neural sampler.

    Attributes:
        bins: The number of bins on each axis, which must be even.
        power: Training minimises ⟨|w|^power⟩. 2 minimises the variance, and 4 favours the unweighting efficiency.
        points: The maximum number of function evaluations for training.

    Raises:
        SamplingError: If `bins` is below 2, or `points` is negative.

    Example:
        >>> options = jaxdip.VegasOptions(bins=32, points=50_000)
        >>> jaxdip.integrate(lambda u: 2 * u[:, 0], dim=1, sampler=options, seed=1, precision=0.01).sampler.bins
        32
    """

    bins: int = 256
    power: float | int = 4.0
    points: int | float = 4_000_000

    def __post_init__(self) -> None:
        validate_count("bins", self.bins, 2)
        validate_count("points", self.points, 0)


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The options that `FlowOptions` and `McnnOptions` have in common, which the former documents."""

    loss: str = "tail"
    focus: float = 0.05
    rate: float | int = 5e-3
    hidden: tuple[int, ...] = (32, 32)
    batches: int = 1
    thinning: int = 4
    replay: int = 16
    steps: int = 8
    minibatch: int = 256
    # Only `integrate` reads these two. The event generator supplies its own budget and grid.
    points: int | float = 8_000_000
    vegas: VegasOptions = VegasOptions(points=1_600_000)

    def __post_init__(self) -> None:
        validate_choice("loss", self.loss, LOSSES)
        for name in ("batches", "thinning", "replay", "steps", "minibatch", "points"):
            validate_count(name, getattr(self, name))
        for width in self.hidden:
            validate_count("hidden", width)
        if not (self.rate > 0 and 0 < self.focus < 1):
            raise SamplingError(f"Training needs rate > 0 and 0 < focus < 1, not {self.rate}, {self.focus}.")


@dataclass(frozen=True, kw_only=True)
class FlowOptions(TrainingOptions):
    """Options for a normalising flow of coupling layers, for the `sampler` argument of `integrate`.

    Training runs in rounds. Each round evaluates new points, stores some in a replay buffer, and takes Adam steps.

    Attributes:
        transform: The map of one coordinate: "affine", or the spline "linear", "quadratic" or "rational".
        bins: The number of bins of each spline.
        layers: The number of coupling layers. The default is 2⌈log₂ dim⌉, and at least 4.
        defensive: One point in this many bypasses the flow and comes from the VEGAS grid alone. 0 turns this off.
        hidden: The widths of the hidden layers of each network.
        loss: "tail", "kl", "chi2", "exponential" or "reverse_kl".
        focus: The "tail" loss is ⟨|w|^p⟩, with p chosen so that the effective sample size of |w|^p is at least this
            fraction of the points.
        rate: The peak learning rate.
        batches: The number of batches of 4096 points that each round evaluates.
        thinning: One point in this many enters the replay buffer.
        replay: The number of rounds that the replay buffer holds.
        steps: The number of optimiser steps in each round.
        minibatch: The number of points in each optimiser step.
        points: The maximum number of function evaluations for training the flow.
        vegas: The options of the VEGAS grid, which is trained first.

    Raises:
        SamplingError: If a name is unknown, or a number is out of range.

    Example:
        >>> options = jaxdip.FlowOptions(transform="rational", defensive=8)
        >>> options.loss, options.bins
        ('tail', 16)
    """

    transform: str = "quadratic"
    bins: int = 16
    layers: int | None = None
    defensive: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("transform", self.transform, TRANSFORMS)
        validate_count("bins", self.bins)
        if self.defensive:
            validate_count("defensive", self.defensive, 2)
        if self.layers is not None:
            validate_count("layers", self.layers)


@dataclass(frozen=True, kw_only=True)
class McnnOptions(TrainingOptions):
    """Options for MCNN, a map by one fully connected network, for the `sampler` argument of `integrate`.

    `loss`, `focus`, `batches`, `thinning`, `steps`, `minibatch` and `vegas` are as in `FlowOptions`.

    Attributes:
        rate: The peak learning rate.
        hidden: The widths of the network's hidden layers.
        replay: The number of training rounds that the replay buffer holds.
        points: The maximum number of function evaluations for training the network.
        sharpness: The parameter p of the soft-clipping output function, in (0, 50].
        smoothed: A function to train on instead of the integrand, typically the integrand with each cut replaced by
            `jaxdip.sampling.mcnn.smooth_cut`.

    Raises:
        SamplingError: If a name is unknown, or a number is out of range.

    Example:
        >>> jaxdip.McnnOptions(loss="reverse_kl").hidden
        (48, 48, 48)
    """

    rate: float | int = 2e-3
    hidden: tuple[int, ...] = (48, 48, 48)
    replay: int = 2
    points: int | float = 4_000_000
    sharpness: float | int = 4.0
    smoothed: Callable | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.sharpness <= 50:
            raise SamplingError(f"`sharpness` must be in (0, 50], but is {self.sharpness}.")
