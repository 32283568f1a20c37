"""The bytes of a token's cache, as MLPerf's engine counts them: every layer, in float16."""

from raydlio.config.models.presets import preset_named
from raydlio.errors import UsageError

TOKEN_BYTES = {
    "tiny-1b": 24_576,
    "mistral-7b": 131_072,
    "llama2-7b": 524_288,
    "llama3.1-8b": 131_072,
    "llama3.1-70b-instruct": 327_680,
    "deepseek-v3": 70_272,
    "qwen3-32b": 262_144,
    "gpt-oss-20b": 49_152,
    "gpt-oss-120b": 73_728,
}


def mlperf_model(spelt: str) -> str:
    if (name := preset_named(spelt)) and name in TOKEN_BYTES:
        return name
    raise UsageError(
        f"MLPerf's KV cache benchmark has no model named {spelt!r}",
        f"Choose from {', '.join(TOKEN_BYTES)}. `raydlio kvcache` takes any model.",
    )
