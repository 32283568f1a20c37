"""Real torch.distributed.checkpoint on gloo: a small Llama under FSDP2, with AdamW's state.

with real_dcp(config, processes=3) as job:
    job.save(folder, ranks=2)
    job.load(folder, ranks=3)

The processes stay up between orders, since importing PyTorch takes longer than most of them.
"""

import contextlib
import functools
import io
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

_ANSWER_S = 180
_BY_ROWS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head")
_BY_COLUMNS = ("o_proj", "down_proj")


class Done(NamedTuple):
    seconds: float
    reads: list[tuple[str, int, int]]
    """Of a traced load: the file, the offset and the length of each read of the storage."""
    copy_s: float
    """Of a save in the background: until `async_save` returned."""


def write_config(folder, *, layers, hidden, vocabulary):
    """The model's `config.json`. FSDP keeps its weights in 32 bits."""
    config = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
    }
    (path := Path(folder, "config.json")).write_text(json.dumps(config))
    return path


class Job:
    """Each order returns every rank's `Done`. `shards` below the number of copies is HSDP."""

    def __init__(self, pipes):
        self._pipes = pipes

    def save(self, folder, ranks, *, background=False, tensor=1, shards=0):
        return self._order("async_save" if background else "save", folder, ranks, tensor, shards)

    def load(self, folder, ranks, *, traced=False, tensor=1, shards=0):
        return self._order("traced_load" if traced else "load", folder, ranks, tensor, shards)

    def _order(self, action, folder, ranks, *split):
        for pipe in self._pipes:
            pipe.send((action, str(folder), ranks, *split))
        answers = []
        for pipe in self._pipes:
            if not pipe.poll(_ANSWER_S):
                raise TimeoutError(f"DCP has not answered for {_ANSWER_S} s")
            answers.append(pipe.recv())
        return answers[:ranks]


@contextlib.contextmanager
def real_dcp(config, processes):
    context, pipes, workers = multiprocessing.get_context("spawn"), [], []
    with tempfile.TemporaryDirectory() as meeting:
        try:
            for rank in range(processes):
                ours, theirs = context.Pipe()
                arguments = (theirs, json.loads(config.read_text()), meeting, rank, processes)
                workers.append(context.Process(target=_serve, args=arguments, daemon=True))
                workers[-1].start()
                theirs.close()
                pipes.append(ours)
            yield Job(pipes)
        finally:
            for worker in workers:
                worker.kill()
                worker.join()


def _serve(pipe, config, meeting, rank, processes):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{meeting}/ranks", rank=rank, world_size=processes)
    state_of = functools.cache(functools.partial(_state, config))
    while True:
        action, folder, *split = pipe.recv()
        group, state = state_of(*split)
        pipe.send(_carry_out(action, folder, group, state) if state else None)


def _carry_out(action, folder, group, state):
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp

    reads, where = [], {"checkpoint_id": folder, "process_group": group}
    dist.barrier(group)
    began, copy_s = time.perf_counter(), 0.0
    if action == "save":
        dcp.save(state, **where)
    elif action == "async_save":
        saving = dcp.async_save(state, **where)
        copy_s = time.perf_counter() - began
        saving.result()
    elif action == "load":
        dcp.load(state, **where)
    else:
        reader = dcp.FileSystemReader(folder)
        reader.fs.create_stream = lambda path, mode: _traced(path, reads)
        dcp.load(state, storage_reader=reader, process_group=group)
    dist.barrier(group)
    return Done(time.perf_counter() - began, reads, copy_s)


def _traced(path, reads):
    """As `open(path, "rb")`."""

    class Raw(io.FileIO):
        def readinto(self, buffer):
            offset, length = self.tell(), super().readinto(buffer)
            reads.append((Path(path).name, offset, length))
            return length

    return io.BufferedReader(Raw(path), os.stat(path).st_blksize)


def _state(config, ranks, tensor, shards):
    """All processes take part in making the groups, also those that get no state."""
    import torch
    import torch.distributed as dist
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    grid = torch.arange(ranks).reshape(-1, shards or ranks // tensor, tensor)
    mesh = DeviceMesh("cpu", grid, mesh_dim_names=("replica", "shard", "tensor"))
    group = dist.new_group(list(range(ranks)))
    if dist.get_rank() >= ranks:
        return group, None
    model = _llama(config)
    if tensor > 1:
        styles = dict.fromkeys(_BY_ROWS, parallel.ColwiseParallel)
        styles |= dict.fromkeys((*_BY_COLUMNS, "embed_tokens"), parallel.RowwiseParallel)
        lasts = {name: name.rpartition(".")[2] for name, _ in model.named_modules()}
        plan = {name: styles[last]() for name, last in lasts.items() if last in styles}
        parallel.parallelize_module(model, mesh["tensor"], plan)
    fully_shard(model, mesh=mesh["replica", "shard"] if shards else mesh["shard"])
    weights, states = get_state_dict(model, torch.optim.AdamW(model.parameters(), foreach=False))
    return group, {"model": weights, "optim": states}


def _llama(config):
    """Only its parameters, under the names that transformers gives them."""
    from torch import nn

    def named(**parts):
        module = nn.Module()
        for name, part in parts.items():
            module.add_module(name, part)
        return module

    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    linear = functools.partial(nn.Linear, bias=False)
    layers = (
        named(
            self_attn=named(
                q_proj=linear(hidden, hidden),
                k_proj=linear(hidden, keys),
                v_proj=linear(hidden, keys),
                o_proj=linear(hidden, hidden),
            ),
            mlp=named(
                gate_proj=linear(hidden, inner),
                up_proj=linear(hidden, inner),
                down_proj=linear(inner, hidden),
            ),
            input_layernorm=nn.RMSNorm(hidden),
            post_attention_layernorm=nn.RMSNorm(hidden),
        )
        for _ in range(config["num_hidden_layers"])
    )
    body = named(
        embed_tokens=nn.Embedding(config["vocab_size"], hidden),
        layers=nn.ModuleList(layers),
        norm=nn.RMSNorm(hidden),
    )
    return named(model=body, lm_head=linear(hidden, config["vocab_size"]))
