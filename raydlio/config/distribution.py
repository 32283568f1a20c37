"""How long a simulated piece of work takes: a constant, or one of DLIO's distributions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from raydlio.config.value_types import Seconds

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Each type is also a method of numpy's Generator, which takes these parameters in this order.
PARAMETERS = {
    "normal": ("mean", "stdev"),
    "uniform": ("min", "max"),
    "gamma": ("shape", "scale"),
    "exponential": ("scale",),
    "poisson": ("lam",),
}


@dataclass(frozen=True, kw_only=True)
class Distribution:
    """Seconds, under DLIO's parameter names. A constant is a normal with no spread."""

    type: Literal["normal", "uniform", "gamma", "exponential", "poisson"] = "normal"
    mean: Seconds = 0.0
    stdev: Seconds = 0.0
    min: Seconds = 0.0
    max: Seconds = 0.0
    shape: Seconds = 0.0
    scale: Seconds = 0.0
    lam: Seconds = 0.0

    @property
    def parameters(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in PARAMETERS[self.type]}

    @property
    def is_constant(self) -> bool:
        if self.type == "normal":
            return self.stdev == 0
        return self.min == self.max if self.type == "uniform" else self.mean_s == 0

    @property
    def mean_s(self) -> float:
        """The expected value of `draw`, which for a wide normal lies above `mean`."""
        match self.type:
            case "uniform":
                return (self.min + self.max) / 2
            case "gamma":
                return self.shape * self.scale
            case "exponential":
                return self.scale
            case "poisson":
                return self.lam
        if self.stdev == 0:
            return self.mean
        z = self.mean / self.stdev
        share_above_zero = (1 + math.erf(z / math.sqrt(2))) / 2
        density = math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        return self.mean * share_above_zero + self.stdev * density

    def draw(self, rng: np.random.Generator, count: int) -> NDArray[np.float64]:
        """`count` times in seconds. Draws below 0 become 0."""
        import numpy as np

        if self.is_constant:
            return np.full(count, self.mean_s, dtype=np.float64)
        drawn = getattr(rng, self.type)(*self.parameters.values(), size=count)
        return np.asarray(drawn, dtype=np.float64).clip(min=0)

    def to_plain(self) -> float | dict[str, str | float]:
        """As a workload file spells it."""
        return self.mean_s if self.is_constant else {"type": self.type, **self.parameters}
