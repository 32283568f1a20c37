"""The tensors of a training job's state: the weights, and what AdamW keeps for each."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raydlio.config.models.description import ITEM_BYTES, Model
from raydlio.config.schema import ModelSection
from raydlio.kinds.checkpoint.layout import Part, stage_layers

PRECISION_BYTES = {"int8": 1, "uint8": 1, "fp16": 2, "bf16": 2, "fp32": 4, "fp64": 8}
ROWS, COLUMNS = 0, 1

_EXPERT = re.compile(r"(?<=\.experts\.)\d+\.")
_ADAMW_SETTINGS = 12  # Such as the learning rate. DCP saves each as an item of its own.


class Tensor(NamedTuple):
    """As a matrix, which is all that sharding needs. Copies of a job divide its rows."""

    name: str
    rows: int
    columns: int
    item_bytes: int
    split: int | None = None
    """Whether tensor parallelism divides its `ROWS` or its `COLUMNS`."""
    layer: int | None = None
    part: Part = "model"
    is_sharded: bool = True
    """False of a counter or a setting, which every rank holds."""

    @property
    def is_setting(self) -> bool:
        return not self.item_bytes


def weights_of(model: Model) -> list[Tensor]:
    """Training stacks a layer's experts in one tensor for each of their matrices."""
    found: dict[str, Tensor] = {}
    for weight in model.weights():
        name, rows, split = _EXPERT.sub("", weight.name), weight.shape[0], weight.split
        if weight.is_routed or (split or 0) > COLUMNS:
            rows = weight.elements // weight.shape[-1 if split is None else split]
            split = None if split is None else COLUMNS
        columns = weight.elements // rows
        rows += found[name].rows if name in found else 0
        found[name] = Tensor(name, rows, columns, ITEM_BYTES[weight.dtype], split, weight.layer)
    return list(found.values())


def weights_of_section(section: ModelSection) -> list[Tensor]:
    """Of a model that DLIO's keys describe. A transformer is taken to have Llama's layers."""
    found = []
    if section.type != "transformer" and section.model_size_bytes:
        found.append(Tensor("state", section.model_size_bytes, 1, 1, ROWS))
    layers = range(section.num_layers)
    if section.layer_parameters:
        sizes = list(enumerate(section.layer_parameters))
        return found + [
            Tensor(f"{i}.{n}", size, 1, 1, ROWS, i) for i in layers for n, size in sizes
        ]
    if not layers:
        return found
    shape, item_bytes = section.transformer, PRECISION_BYTES[section.model_datatype]
    hidden, inner = shape.hidden_size, shape.ffn_hidden_size
    keys = hidden // shape.num_attention_heads * shape.num_kv_heads
    matrices = {
        "self_attn.q_proj": (hidden, hidden, ROWS),
        "self_attn.k_proj": (keys, hidden, ROWS),
        "self_attn.v_proj": (keys, hidden, ROWS),
        "self_attn.o_proj": (hidden, hidden, COLUMNS),
        "mlp.gate_proj": (inner, hidden, ROWS),
        "mlp.up_proj": (inner, hidden, ROWS),
        "mlp.down_proj": (hidden, inner, COLUMNS),
        "input_layernorm": (hidden, 1, None),
        "post_attention_layernorm": (hidden, 1, None),
    }
    table = Tensor("model.embed_tokens.weight", shape.vocab_size, hidden, item_bytes, ROWS)
    found.append(table)
    for layer in layers:
        for name, (rows, columns, split) in matrices.items():
            name = f"model.layers.{layer}.{name}.weight"
            found.append(Tensor(name, rows, columns, item_bytes, split, layer))
    norm = Tensor("model.norm.weight", hidden, 1, item_bytes)
    return [*found, norm, table._replace(name="lm_head.weight")]


def with_optimizer(weights: Sequence[Tensor], section: ModelSection) -> list[Tensor]:
    """In the order of the job's state dict."""
    if section.optimization_groups:
        groups = enumerate(section.optimization_groups)
        sized = [Tensor(f"group{n}", size, 1, 1, part="optimizer") for n, size in groups]
        return [*weights, *(group for group in sized for _ in range(3))]
    if section.layer_parameters or all(weight.layer is None for weight in weights):
        return list(weights)  # These sizes say nothing of an optimizer.
    item_bytes = PRECISION_BYTES[section.optimizer_datatype]
    setting = Tensor("optim.param_groups.0.setting", 1, 1, 0, part="optimizer", is_sharded=False)
    states = (state for weight in weights for state in _states(weight, item_bytes))
    return [*weights, *states, *[setting] * _ADAMW_SETTINGS]


def stages_of(tensors: Sequence[Tensor], stages: int) -> list[int]:
    """Each tensor's pipeline stage. The embeddings go on the first, and the output on the last."""
    layers = 1 + max(tensor.layer or 0 for tensor in tensors)
    by_layer = [stage for stage in range(stages) for _ in stage_layers(layers, stages, stage)]
    found = []
    for tensor in tensors:
        if tensor.layer is not None:
            found.append(by_layer[tensor.layer])
        else:
            found.append(0 if "embed_tokens" in tensor.name else stages - 1)
    return found


def _states(weight: Tensor, item_bytes: int) -> Iterator[Tensor]:
    """Weights that are narrower than the optimizer's type have a master copy in that type."""
    stem = f"optim.state.{weight.name}"
    yield Tensor(f"{stem}.step", 1, 1, 4, None, weight.layer, "optimizer", is_sharded=False)
    for name in ("exp_avg", "exp_avg_sq", *["master"] * (weight.item_bytes < item_bytes)):
        yield weight._replace(name=f"{stem}.{name}", item_bytes=item_bytes, part="optimizer")
