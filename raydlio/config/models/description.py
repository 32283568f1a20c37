"""A transformer's shape, and what follows from it: its tensors, its KV cache and its compute."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from raydlio.errors import SettingError

ITEM_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "U8": 1}
"""By the names that safetensors gives the types."""
_REPLICATED = re.compile(r"norm|\.(gate|router|shared_expert_gate|q_a_proj|kv_a_proj_with_mqa)\.")
# A block's last matrix, under the names that various architectures give it.
_LAST_MATRIX = re.compile(r"\.(o_proj|out_proj|down_proj|wo|w2|fc2|dense|dense_4h_to_h)([._]|$)")


class Weight(NamedTuple):
    name: str
    """As in the files that Hugging Face's transformers saves."""
    shape: tuple[int, ...]
    dtype: str = "BF16"
    layer: int | None = None

    @property
    def split(self) -> int | None:
        """The dimension that tensor parallelism divides. None if every rank holds all of it.

        As in Megatron-LM, that is a matrix's outputs, but the inputs of each block's last one.
        """
        name, dimensions = self.name, len(self.shape)
        by_inputs = bool(_LAST_MATRIX.search(name))
        if not dimensions or _REPLICATED.search(name) or (by_inputs and name.endswith("bias")):
            return None
        is_stack = bool(re.search(r"\.experts\.\D", name))  # Its first dimension is the expert.
        if name.endswith((".qweight", ".qzeros", ".scales")) or (
            is_stack and name.endswith("proj")
        ):
            by_inputs = not by_inputs  # These are stored transposed.
        return min(dimensions - 1, is_stack + by_inputs)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.elements * ITEM_BYTES[self.dtype]

    @property
    def is_routed(self) -> bool:
        """Whether only the tokens that are routed to its expert pass through it."""
        return ".experts." in self.name


@dataclass(frozen=True, kw_only=True)
class GroupedAttention:
    """Multi-head attention too: that has a key and value head for every head."""

    heads: int
    kv_heads: int
    head_size: int
    biases: str = ""
    """The projections that have one, out of `qkvo`."""
    qk_norm: Literal["head", "whole"] | None = None
    fused: bool = False
    sinks: bool = False

    @property
    def pair_flops(self) -> int:
        """For one token to attend to another, in one layer."""
        return 4 * self.heads * self.head_size

    def kv_values(self, tensor_parallel: int) -> int:
        return 2 * -(-self.kv_heads // tensor_parallel) * self.head_size

    def weights(self, hidden: int) -> Iterator[Weight]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        widths = {"qkv": queries + 2 * keys} if self.fused else {"q": queries, "k": keys, "v": keys}
        for name, width in widths.items():
            yield Weight(f"{name}_proj.weight", (width, hidden))
            if name in self.biases:
                yield Weight(f"{name}_proj.bias", (width,))
        yield Weight("o_proj.weight", (hidden, queries))
        if "o" in self.biases:
            yield Weight("o_proj.bias", (hidden,))
        for name, width in (("q", queries), ("k", keys)) if self.qk_norm else ():
            normed = self.head_size if self.qk_norm == "head" else width
            yield Weight(f"{name}_norm.weight", (normed,))
        if self.sinks:
            yield Weight("sinks", (self.heads,))


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """DeepSeek's: the cache holds one compressed vector a token, which all heads share."""

    heads: int
    latent_size: int
    query_rank: int | None
    rotary_size: int
    key_size: int
    """Of one head, without the rotary part."""
    value_size: int

    @property
    def pair_flops(self) -> int:
        return 2 * self.heads * (self.key_size + self.rotary_size + self.value_size)

    def kv_values(self, tensor_parallel: int) -> int:
        return self.latent_size + self.rotary_size

    def weights(self, hidden: int) -> Iterator[Weight]:
        queries, latent = self.heads * (self.key_size + self.rotary_size), self.latent_size
        if rank := self.query_rank:
            yield Weight("q_a_proj.weight", (rank, hidden))
            yield Weight("q_a_layernorm.weight", (rank,))
            yield Weight("q_b_proj.weight", (queries, rank))
        else:
            yield Weight("q_proj.weight", (queries, hidden))
        yield Weight("kv_a_proj_with_mqa.weight", (latent + self.rotary_size, hidden))
        yield Weight("kv_a_layernorm.weight", (latent,))
        expanded = self.heads * (self.key_size + self.value_size)
        yield Weight("kv_b_proj.weight", (expanded, latent))
        yield Weight("o_proj.weight", (hidden, self.heads * self.value_size))


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    active: int
    ffn_size: int
    layers: frozenset[int]
    """Those that have experts. The others are dense."""
    shared_ffn_size: int = 0
    naming: Literal["qwen", "mixtral", "deepseek", "gpt-oss"] = "qwen"
    router_bias: bool = False

    def weights(self, hidden: int) -> Iterator[Weight]:
        if self.naming == "gpt-oss":
            yield from self._stacked(hidden)
            return
        is_mixtral = self.naming == "mixtral"
        block = "block_sparse_moe" if is_mixtral else "mlp"
        names = ("w1", "w3", "w2") if is_mixtral else _GATED
        yield Weight(f"{block}.gate.weight", (self.count, hidden))
        if self.router_bias:
            yield Weight(f"{block}.gate.e_score_correction_bias", (self.count,), "F32")
        for expert in range(self.count):
            yield from _feed_forward(f"{block}.experts.{expert}", hidden, self.ffn_size, names)
        if self.shared_ffn_size and self.naming == "qwen":
            yield from _feed_forward("mlp.shared_expert", hidden, self.shared_ffn_size)
            yield Weight("mlp.shared_expert_gate.weight", (1, hidden))
        elif self.shared_ffn_size:
            yield from _feed_forward("mlp.shared_experts", hidden, self.shared_ffn_size)

    def _stacked(self, hidden: int) -> Iterator[Weight]:
        count, inner = self.count, self.ffn_size
        yield Weight("mlp.router.weight", (count, hidden))
        yield Weight("mlp.router.bias", (count,))
        yield Weight("mlp.experts.gate_up_proj", (count, hidden, 2 * inner))
        yield Weight("mlp.experts.gate_up_proj_bias", (count, 2 * inner))
        yield Weight("mlp.experts.down_proj", (count, inner, hidden))
        yield Weight("mlp.experts.down_proj_bias", (count, hidden))


_GATED = ("gate_proj", "up_proj", "down_proj")


def _feed_forward(
    block: str, hidden: int, inner: int, names: tuple[str, ...] = _GATED, bias: bool = False
) -> Iterator[Weight]:
    """With two names, the first is the gate and the up projection in one."""
    *ups, down = names
    for name in ups:
        yield Weight(f"{block}.{name}.weight", (2 * inner // len(ups), hidden))
        if bias:
            yield Weight(f"{block}.{name}.bias", (inner,))
    yield Weight(f"{block}.{down}.weight", (hidden, inner))
    if bias:
        yield Weight(f"{block}.{down}.bias", (hidden,))


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    """Safe in a file's name."""
    hidden_size: int
    vocab_size: int
    ffn_size: int
    attention: GroupedAttention | LatentAttention
    windows: tuple[int | None, ...]
    """For each layer, the most tokens that one attends to. None if it attends to all before it."""
    experts: Experts | None = None
    norms: tuple[str, ...] = ("input", "post_attention")
    fused_ffn: bool = False
    ffn_bias: bool = False
    tied: bool = False
    """Whether the output uses the table of embeddings, and has no tensor of its own."""
    dtype: str = "BF16"
    """Of the weights as they are trained, and of those that are not quantized."""
    quantization: str | None = None
    """How the served files hold the layers' matrices: see `served_weights`."""
    kv_item_bytes: int = 2
    """Engines serve a float32 model in 16 bits, and quantized weights leave the cache as it is."""
    is_text_part: bool = False
    """Whether this is only the language model of one that also takes images or sound."""

    @property
    def layers(self) -> int:
        return len(self.windows)

    def weights(self) -> Iterator[Weight]:
        """The parameters, not quantized, from the input to the output."""
        table = (self.vocab_size, self.hidden_size)
        yield Weight("model.embed_tokens.weight", table, self.dtype)
        for layer in range(self.layers):
            for name, shape, dtype, _ in self._layer(layer):
                own_type = dtype if dtype == "F32" else self.dtype
                yield Weight(f"model.layers.{layer}.{name}", shape, own_type, layer)
        yield Weight("model.norm.weight", (self.hidden_size,), self.dtype)
        if not self.tied:
            yield Weight("lm_head.weight", table, self.dtype)

    @cached_property
    def parameters(self) -> int:
        return sum(weight.elements for weight in self.weights())

    @cached_property
    def size_bytes(self) -> int:
        """Of `weights`."""
        return sum(weight.size_bytes for weight in self.weights())

    @cached_property
    def active_parameters(self) -> int:
        """Those that each token is multiplied with. Its embedding is only looked up."""
        idle = 0 if self.tied else self.vocab_size * self.hidden_size
        if experts := self.experts:
            routed = sum(weight.elements for weight in self.weights() if weight.is_routed)
            idle += routed * (experts.count - experts.active) // experts.count
        return self.parameters - idle

    def kv_values(self, tensor_parallel: int = 1) -> int:
        """What one rank caches of one token in one layer. It holds at least one whole head."""
        return self.attention.kv_values(tensor_parallel)

    def require_heads_split(self, tensor_parallel: int) -> None:
        """Refuses an engine of so many accelerators, where vLLM would."""
        if not self._splits_heads(tensor_parallel):
            fitting = ", ".join(str(n) for n in range(1, 17) if self._splits_heads(n))
            raise SettingError(
                "tensor_parallel",
                f"{tensor_parallel} accelerators cannot share the attention heads of {self.name} "
                "equally",
                f"Choose --tensor-parallel from {fitting}.",
            )

    def _splits_heads(self, size: int) -> bool:
        """With more accelerators than key and value heads, each is copied equally often."""
        attention = self.attention
        kv_heads = attention.kv_heads if isinstance(attention, GroupedAttention) else 1
        return not attention.heads % size and not max(size, kv_heads) % min(size, kv_heads)

    def prefill_flops(self, tokens: int, cached: int = 0) -> float:
        """To compute a prompt of so many `tokens` in all, of which the first `cached` are there."""
        pairs = sum(
            layers * (_attended(tokens, window) - _attended(cached, window))
            for window, layers in self._layers_by_window.items()
        )
        return 2.0 * self.active_parameters * (tokens - cached) + self.attention.pair_flops * pairs

    @cached_property
    def _layers_by_window(self) -> Counter[int | None]:
        return Counter(self.windows)

    def _layer(self, layer: int) -> Iterator[Weight]:
        hidden = self.hidden_size
        for weight in self.attention.weights(hidden):
            yield weight._replace(name=f"self_attn.{weight.name}")
        if self.experts and layer in self.experts.layers:
            yield from self.experts.weights(hidden)
        else:
            names = ("gate_up_proj", "down_proj") if self.fused_ffn else _GATED
            yield from _feed_forward("mlp", hidden, self.ffn_size, names, self.ffn_bias)
        yield from (Weight(f"{name}_layernorm.weight", (hidden,)) for name in self.norms)


def _attended(tokens: int, window: int | None) -> int:
    """The pairs of a token and one that it attends to, in a prompt of this length."""
    ramp = min(tokens, window or tokens)
    return ramp * (ramp + 1) // 2 + (tokens - ramp) * ramp
