"""From `--model`, and the flags that change its numbers, to the model's description."""

from __future__ import annotations

import json
import os
import re
from dataclasses import replace
from pathlib import PurePath
from typing import Annotated, Any, Literal

from raydlio.config.locations import PathLike
from raydlio.config.models.architectures import (
    ARCHITECTURES,
    LARGEST_DIMENSION,
    MOST_EXPERTS,
    MOST_LAYERS,
    model_of,
)
from raydlio.config.models.description import Model
from raydlio.config.models.presets import PRESETS, preset_named
from raydlio.config.origin import at_origin
from raydlio.config.parsing.scalars import shown
from raydlio.config.settings import Settings, option
from raydlio.config.textfile import read_text
from raydlio.config.value_types import Range
from raydlio.errors import ConfigError, SettingError

Dimension = Annotated[int, Range(ge=1, le=LARGEST_DIMENSION)]
Layers = Annotated[int, Range(ge=1, le=MOST_LAYERS)]
ExpertCount = Annotated[int, Range(ge=1, le=MOST_EXPERTS)]
Dtype = Literal["bf16", "fp16", "fp32", "fp8", "mxfp4"]

_CONFIG = "config.json"
# Each setting's key in a config, and then what other architectures call it.
_KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    "hidden_size": ("hidden_size", "n_embd", "d_model", "dim"),
    "heads": ("num_attention_heads", "n_head", "num_heads", "n_heads"),
    "ffn_size": ("intermediate_size", "n_inner", "ffn_dim", "d_ff", "ffn_hidden_size"),
    "vocab_size": ("vocab_size",),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "n_kv_heads"),
    "head_size": ("head_dim",),
    "experts": ("num_experts", "num_local_experts", "n_routed_experts"),
    "active_experts": ("num_experts_per_tok",),
    "expert_size": ("moe_intermediate_size",),
}
_NEEDED = ("layers", "hidden_size", "heads", "ffn_size", "vocab_size")
_TORCH_TYPES = {"fp16": "float16", "fp32": "float32"}


def _number(help: str) -> Any:
    return option(help, default=None, rare=True, metavar="N")


class ModelSettings(Settings, group="the model's shape, to change it or if it is not known"):
    layers: Layers | None = _number("transformer layers")
    hidden_size: Dimension | None = _number("the width of the hidden state")
    heads: Dimension | None = _number("attention heads")
    ffn_size: Dimension | None = _number("the width of a dense feed-forward layer")
    vocab_size: Dimension | None = _number("tokens in the vocabulary")
    kv_heads: Dimension | None = _number("key and value heads (default: as many as heads)")
    head_size: Dimension | None = _number("a head's width (default: the hidden size over heads)")
    experts: ExpertCount | None = _number("experts in a layer")
    active_experts: ExpertCount | None = _number("the experts that each token uses")
    expert_size: Dimension | None = _number("an expert's width (default: --ffn-size)")
    dtype: Dtype | None = option(
        "the weights' type (default: the model's)", default=None, rare=True
    )

    @property
    def shape_flags(self) -> list[str]:
        """Those of these flags that were given."""
        return [_flag(name) for name in ModelSettings.options() if getattr(self, name) is not None]

    def for_command(self) -> dict[str, Any]:
        values = super().for_command()
        if model := getattr(self, "model", None):
            values["model"] = at_origin(model) if is_model_path(model) else os.fspath(model)
        return values

    def described(self, model: PathLike) -> Model:
        """`model` is a preset, a config.json or a folder with one, or a name for these flags."""
        text = os.fspath(model).strip()
        given = {keys[0]: value for name, keys in _KEYS.items() if (value := getattr(self, name))}
        is_whole = all(getattr(self, name) for name in _NEEDED)
        if self.experts and not self.active_experts:
            hint = "Add --active-experts, such as 2."
            raise SettingError("experts", "--experts needs the number that a token uses", hint)
        if is_model_path(text):
            source = text if text.lower().endswith(".json") else os.path.join(text, _CONFIG)
            name, whole = _name_of(source), _read(source)
        elif preset := preset_named(text):
            name, source, whole = preset, preset, PRESETS[preset]
        elif is_whole:
            name, source, whole = _safe(text), text, {}
        else:
            raise SettingError(
                "model",
                f"no model is named {shown(text)}",
                f"Give the path of its {_CONFIG}, or choose from {', '.join(PRESETS)}.",
            )
        config = _language_part(whole)
        if str(config.get("model_type")) not in ARCHITECTURES:
            if not is_whole:
                raise _unknown(source, config)
            kept = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")
            config = {key: config.get(key) for key in kept} | {"model_type": "llama"}
        if self.dtype:
            method = {"quant_method": self.dtype} if self.dtype in ("fp8", "mxfp4") else None
            dtype = _TORCH_TYPES.get(self.dtype, "bfloat16")
            config = config | {"dtype": dtype, "quantization_config": method}
        found = model_of(name, config | given, source + " with your flags" * bool(given))
        return replace(found, is_text_part="text_config" in whole)


def is_model_path(model: PathLike) -> bool:
    """A preset's name means the preset, even beside a folder of that name."""
    text = os.fspath(model).strip()
    if "/" in text or text.lower().endswith(".json"):
        return True
    return not preset_named(text) and os.path.isdir(text)


def _read(source: str) -> dict[str, Any]:
    if "://" in source:
        problem = f"--model takes a {_CONFIG} on this machine, not a URL"
        raise SettingError("model", problem, "Download that one file, and give its path.")
    hint = f"Give the {_CONFIG} that lies beside the model's weights on Hugging Face."
    text = read_text(source, "model's config")
    if text.startswith("version https://git-lfs"):
        raise ConfigError(f"{source} is a Git LFS pointer, not the file", "Run `git lfs pull`.")
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{source} is not JSON: {error}", hint) from None
    if not isinstance(config, dict):
        raise ConfigError(f"{source} is not a model's config", hint)
    return config


def _language_part(config: dict[str, Any]) -> dict[str, Any]:
    """A model that also takes images keeps its language model's keys in a section."""
    if not isinstance(part := config.get("text_config"), dict):
        return config
    outer = ("model_type", "dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")
    return {key: config[key] for key in outer if key in config} | part


def _unknown(source: str, config: dict[str, Any]) -> ConfigError:
    flags = []
    for name, keys in _KEYS.items():
        value = next((config[key] for key in keys if type(config.get(key)) is int), None)
        if value or name in _NEEDED:
            flags.append(f"{_flag(name)} {value or 'N'}")
    kind = config.get("model_type")
    problem = (
        f"raydlio does not know the architecture {shown(kind)}" if kind else "has no model_type"
    )
    return ConfigError(
        f"{source}: {problem}",
        f"To size it as a model with Llama's layers, add {' '.join(flags)}. "
        f"The known ones are {', '.join(ARCHITECTURES)}.",
    )


def _name_of(source: str) -> str:
    path = PurePath(at_origin(source))
    if path.name.lower() != _CONFIG:
        return _safe(path.stem)
    # Hugging Face's cache has it in models--OWNER--NAME/snapshots/COMMIT/.
    cached = re.search(r"/models--[^/]+?--([^/]+)/snapshots/[^/]+$", str(path.parent))
    return _safe(cached[1] if cached else path.parent.name)


def _safe(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name)[:64].strip("-.") or "model"


def _flag(name: str) -> str:
    return ModelSettings.options()[name].label
