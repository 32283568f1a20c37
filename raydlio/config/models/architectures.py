"""Reads a Hugging Face `config.json` of each architecture that raydlio knows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from raydlio.config.models.description import Experts, GroupedAttention, LatentAttention, Model
from raydlio.config.parsing.scalars import shown
from raydlio.errors import ConfigError

MOST_LAYERS, MOST_EXPERTS, LARGEST_DIMENSION = 512, 2048, 2**24
_MOST_EXPERTS_IN_ALL = 100_000  # Each has tensors of its own.
DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What its config does not say."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Of the keys that published configs leave out."""
    norms: tuple[str, ...] = ("input", "post_attention")
    biases: str = "qkvo"
    """The projections that have one if `attention_bias` is set."""
    qk_norm: Literal["head", "whole"] | None = None
    fused: bool = False
    experts: Literal["qwen", "mixtral", "deepseek", "gpt-oss"] = "qwen"
    router_bias: bool = False


_GEMMA_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256}
_GEMMA3 = {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4}
_QWEN = {"use_sliding_window": False, "max_window_layers": 28}
_QWEN2 = Architecture(defaults=_QWEN | {"attention_bias": True}, biases="qkv")
_DEEPSEEK_V3 = Architecture(experts="deepseek", router_bias=True)
ARCHITECTURES = {
    "deepseek_v2": Architecture(experts="deepseek"),
    "deepseek_v3": _DEEPSEEK_V3,
    "gemma": Architecture(defaults=_GEMMA),
    "gemma2": Architecture(defaults=_GEMMA | {"sliding_window_pattern": 2}, norms=_GEMMA_NORMS),
    "gemma3_text": Architecture(
        defaults=_GEMMA | _GEMMA3 | {"sliding_window_pattern": 6, "sliding_window": 4096},
        norms=_GEMMA_NORMS,
        qk_norm="head",
    ),
    "glm4_moe": Architecture(biases="qkv", experts="deepseek", router_bias=True),
    "gpt_oss": Architecture(
        defaults={"attention_bias": True, "head_dim": 64, "sliding_window_pattern": 2},
        experts="gpt-oss",
    ),
    "granite": Architecture(),
    "kimi_k2": _DEEPSEEK_V3,
    "llama": Architecture(),
    "ministral": Architecture(),
    "ministral3": Architecture(),
    "mistral": Architecture(),
    "mixtral": Architecture(experts="mixtral"),
    "olmo2": Architecture(norms=("post_attention", "post_feedforward"), qk_norm="whole"),
    "olmoe": Architecture(qk_norm="whole"),
    "phi3": Architecture(fused=True),
    "qwen2": _QWEN2,
    "qwen2_moe": _QWEN2,
    "qwen3": Architecture(defaults=_QWEN | {"head_dim": 128}, qk_norm="head"),
    "qwen3_moe": Architecture(defaults={"use_sliding_window": False}, qk_norm="head"),
    "smollm3": Architecture(defaults={"tie_word_embeddings": True, "use_sliding_window": False}),
}
"""By `model_type`."""


@dataclass(frozen=True)
class _Config:
    values: Mapping[str, Any]
    source: str

    def number(self, key: str, default: int | None = None, most: int = LARGEST_DIMENSION) -> int:
        """With a default, the key may be missing, null or 0."""
        value = self.values.get(key)
        if default is not None and value in (None, 0):
            return default
        if value is None:
            raise self.wrong(f"{key} is missing")
        if type(value) is not int or not 0 < value <= most:
            raise self.wrong(f"{key} must be a whole number from 1 to {most:,}, not {shown(value)}")
        return value

    def is_set(self, key: str, default: bool = False) -> bool:
        if (value := self.values.get(key)) is not None and not isinstance(value, bool):
            raise self.wrong(f"{key} must be true or false, not {shown(value)}")
        return default if value is None else value

    def listed(self, key: str) -> list[Any]:
        if not isinstance(value := self.values.get(key) or [], list):
            raise self.wrong(f"{key} must be a list, not {shown(value)}")
        return value

    def wrong(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.source}: {problem}", "Correct that, or download the file again.")


def model_of(name: str, values: Mapping[str, Any], source: str) -> Model:
    """`values` are the keys of a config whose `model_type` is known. Refusals name `source`."""
    known = ARCHITECTURES[values["model_type"]]
    config = _Config({**known.defaults, **values}, source)
    layers, hidden = (
        config.number("num_hidden_layers", most=MOST_LAYERS),
        config.number("hidden_size"),
    )
    dtype = values.get("dtype") or values.get("torch_dtype") or "bfloat16"
    if (stored := DTYPES.get(str(dtype).lower())) is None:
        problem = f"{source}: raydlio does not know the data type {shown(dtype)}"
        raise ConfigError(problem, "Give the nearest with --dtype, such as bf16 or fp8.")
    return Model(
        name=name,
        hidden_size=hidden,
        vocab_size=config.number("vocab_size"),
        ffn_size=config.number("intermediate_size"),
        attention=_latent(config) if values.get("kv_lora_rank") else _grouped(config, known),
        windows=_windows(config, layers),
        experts=_experts(config, known, layers),
        norms=known.norms,
        fused_ffn=known.fused,
        ffn_bias=config.is_set("mlp_bias"),
        tied=config.is_set("tie_word_embeddings"),
        dtype=stored,
        quantization=_quantization(values.get("quantization_config")),
    )


def _grouped(config: _Config, known: Architecture) -> GroupedAttention:
    heads = config.number("num_attention_heads")
    if (kv_heads := config.number("num_key_value_heads", heads)) > heads:
        problem = f"{config.source}: {heads} heads cannot have {kv_heads} key and value heads"
        raise ConfigError(problem, "Correct --heads or --kv-heads.")
    has_biases = config.is_set("qkv_bias", config.is_set("attention_bias"))
    return GroupedAttention(
        heads=heads,
        kv_heads=kv_heads,
        head_size=config.number("head_dim", max(1, config.number("hidden_size") // heads)),
        biases=known.biases if has_biases else "",
        qk_norm="head" if config.is_set("use_qk_norm") else known.qk_norm,
        fused=known.fused,
        sinks=known.experts == "gpt-oss",
    )


def _latent(config: _Config) -> LatentAttention:
    return LatentAttention(
        heads=config.number("num_attention_heads"),
        latent_size=config.number("kv_lora_rank"),
        query_rank=config.number("q_lora_rank", 0) or None,
        rotary_size=config.number("qk_rope_head_dim"),
        key_size=config.number("qk_nope_head_dim"),
        value_size=config.number("v_head_dim"),
    )


def _windows(config: _Config, layers: int) -> tuple[int | None, ...]:
    window = config.number("sliding_window", 0) if config.is_set("use_sliding_window", True) else 0
    if kinds := config.listed("layer_types"):
        known = ("full_attention", "sliding_attention")
        if odd := [kind for kind in kinds if kind not in known]:
            raise config.wrong(f"its architecture has no layers of the type {shown(odd[0])}")
        slides = [kinds[layer % len(kinds)] == "sliding_attention" for layer in range(layers)]
    elif every := config.number("sliding_window_pattern", 0):
        slides = [(layer + 1) % every != 0 for layer in range(layers)]
    else:
        slides = [layer >= config.number("max_window_layers", 0) for layer in range(layers)]
    return tuple(window if window and each else None for each in slides)


def _experts(config: _Config, known: Architecture, layers: int) -> Experts | None:
    counts = (config.number(key, 0, MOST_EXPERTS) for key in _EXPERT_COUNTS)
    if not (count := next(filter(None, counts), 0)):
        return None
    if count * layers > _MOST_EXPERTS_IN_ALL:
        raise config.wrong(f"its layers have over {_MOST_EXPERTS_IN_ALL:,} experts in all")
    ffn_size = config.number("moe_intermediate_size", config.number("intermediate_size"))
    first, step = config.number("first_k_dense_replace", 0), config.number("decoder_sparse_step", 1)
    dense, every = config.listed("mlp_only_layers"), config.number("moe_layer_freq", 1)
    shared = config.number("n_shared_experts", 0) * ffn_size
    return Experts(
        count=count,
        active=config.number("num_experts_per_tok", most=count),
        ffn_size=ffn_size,
        layers=frozenset(
            layer
            for layer in range(first, layers)
            if (layer + 1) % step == 0 and layer % every == 0 and layer not in dense
        ),
        shared_ffn_size=config.number("shared_expert_intermediate_size", shared),
        naming=known.experts,
        router_bias=known.router_bias,
    )


def _quantization(section: Any) -> str | None:
    if not section:
        return None
    method = section.get("quant_method") if isinstance(section, dict) else None
    return str(method or "an unnamed method").lower()[:40]
