"""A model's tensors as they are published for serving, where its matrices may be quantized."""

from __future__ import annotations

from collections.abc import Iterator

from raydlio.config.models.description import Model, Weight
from raydlio.errors import ConfigError

_FP8_BLOCK = 128  # Rows and columns that share a scale.
_MXFP4_BLOCK = 32  # Values that share a scale. Two fit in a byte.


def served_weights(model: Model) -> Iterator[Weight]:
    if model.quantization not in (None, "fp8", "mxfp4"):
        raise ConfigError(
            f"{model.name} is quantized with {model.quantization}, whose files raydlio cannot size",
            "Add --dtype fp8 for weights of 8 bits, or --dtype mxfp4 for those of 4. To load the "
            "real files, give their folder as --model-dir and leave out --model.",
        )
    # gpt-oss quantizes only its experts, each matrix of which is a stack of all of them.
    dimensions = 3 if model.experts and model.experts.naming == "gpt-oss" else 2
    for weight in model.weights():
        is_router = weight.name.endswith("gate.weight")
        is_matrix = weight.layer is not None and len(weight.shape) == dimensions and not is_router
        if is_matrix and model.quantization == "fp8":
            yield from _fp8(weight)
        elif is_matrix and model.quantization == "mxfp4":
            yield from _mxfp4(weight)
        else:
            yield weight


def _fp8(weight: Weight) -> Iterator[Weight]:
    *stack, rows, columns = weight.shape
    blocks = (*stack, -(-rows // _FP8_BLOCK), -(-columns // _FP8_BLOCK))
    yield weight._replace(dtype="F8_E4M3")
    yield weight._replace(name=f"{weight.name}_scale_inv", shape=blocks, dtype="F32")


def _mxfp4(weight: Weight) -> Iterator[Weight]:
    *stack, outputs, inputs = weight.shape
    if stack:  # A stack is kept transposed until it is quantized.
        outputs, inputs = inputs, outputs
    blocks = (*stack, outputs, -(-inputs // _MXFP4_BLOCK))
    yield Weight(f"{weight.name}_blocks", (*blocks, _MXFP4_BLOCK // 2), "U8", weight.layer)
    yield Weight(f"{weight.name}_scales", blocks, "U8", weight.layer)
