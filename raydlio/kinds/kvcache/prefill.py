"""How long an engine's accelerators take to compute a prompt."""

from __future__ import annotations

from dataclasses import dataclass

from raydlio.config.models.description import Model

H100_FLOPS = 989e12
"""Dense BF16 on the SXM part, from NVIDIA's data sheet."""
UTILIZATION = 0.63
"""What Yang et al. (2024, context parallelism for long-context inference) reached in prefill."""


@dataclass(frozen=True)
class Prefill:
    model: Model
    accelerators: int
    stated_tokens_per_s: float | None
    """Of each accelerator. It holds for a prompt of any length."""

    @property
    def tokens_per_s(self) -> float:
        """Of each accelerator, at the start of a prompt, where attention costs nothing yet."""
        estimate = H100_FLOPS * UTILIZATION / (2 * self.model.active_parameters)
        return self.stated_tokens_per_s or float(round(estimate))

    def seconds(self, tokens: int, cached: int = 0) -> float:
        """For a prompt of so many `tokens` in all, of which the first `cached` are there."""
        if rate := self.stated_tokens_per_s:
            return (tokens - cached) / (rate * self.accelerators)
        flops = H100_FLOPS * UTILIZATION * self.accelerators
        return self.model.prefill_flops(tokens, cached) / flops
