"""The models that need no file: the numbers of their published configs."""

from __future__ import annotations

import re
from typing import Any

_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "num_attention_heads"),
    *("num_key_value_heads", "intermediate_size", "vocab_size"),
)
_GPT_OSS = {
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "quantization_config": {"quant_method": "mxfp4"},
}
_DEEPSEEK_V3 = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "quantization_config": {"quant_method": "fp8"},
}


def _config(*values: str | int, **more: Any) -> dict[str, Any]:
    return dict(zip(_KEYS, values, strict=True)) | more


PRESETS = {
    "llama3.1-8b": _config("llama", 32, 4096, 32, 8, 14_336, 128_256),
    "llama3.1-70b-instruct": _config("llama", 80, 8192, 64, 8, 28_672, 128_256),
    "llama3.1-405b": _config("llama", 126, 16_384, 128, 8, 53_248, 128_256),
    "llama2-7b": _config("llama", 32, 4096, 32, 32, 11_008, 32_000),
    "mistral-7b": _config("mistral", 32, 4096, 32, 8, 14_336, 32_768),
    "qwen3-32b": _config("qwen3", 64, 5120, 64, 8, 25_600, 151_936),
    "deepseek-v3": _config("deepseek_v3", 61, 7168, 128, 128, 18_432, 129_280, **_DEEPSEEK_V3),
    "gpt-oss-20b": _config("gpt_oss", 24, 2880, 64, 8, 2880, 201_088, num_experts=32, **_GPT_OSS),
    "gpt-oss-120b": _config("gpt_oss", 36, 2880, 64, 8, 2880, 201_088, num_experts=128, **_GPT_OSS),
    # MLPerf Storage made these two up. For tiny-1b it gives only the size of the cache.
    "llama3-1t": _config("llama", 128, 25_872, 192, 32, 98_304, 128_256),
    "tiny-1b": _config("llama", 12, 2048, 16, 4, 10_240, 32_000),
}


def preset_named(spelt: str) -> str | None:
    """Llama 3 and 3.1 have the same shapes, as have a model and its instruction-tuned form."""
    return next((name for name in PRESETS if _folded(name) == _folded(spelt)), None)


def _folded(name: str) -> str:
    return re.sub(r"(?<=llama)3(\.1)?|instruct", "", re.sub(r"[-_\s]", "", name.lower()))
