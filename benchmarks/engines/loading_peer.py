"""One rank of vLLM as it loads weights, without a GPU. It runs in the engines' environment.

For each line of JSON on its input, `[strategy, files, place, ranks]`, it loads the files and prints
when it began and when it had the last tensor. The iterators are vLLM's own.
A copy to a buffer stands for the copy to the GPU.
"""

import ast
import contextlib
import itertools
import json
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import psutil
import torch


def weight_utils():
    """That module's functions, without the rest of vLLM, which needs a GPU's libraries."""
    path = Path(find_spec("vllm").origin).parent
    tree = ast.parse((path / "model_executor/model_loader/weight_utils.py").read_text())
    names = {
        "logger": Mock(),
        "_BAR_FORMAT": None,
        "DEFAULT_SAFETENSORS_PREFETCH_NUM_THREADS": 8,
        "DEFAULT_SAFETENSORS_PREFETCH_BLOCK_SIZE": 16 << 20,
        "get_available_memory": lambda: psutil.virtual_memory().available,
        "should_skip_weight": lambda *_: False,
        "model_parallel_is_initialized": lambda: False,
        "current_platform": Mock(is_cuda_alike=lambda: False),
    }
    for node in tree.body:
        is_import = isinstance(node, ast.Import | ast.ImportFrom | ast.Try)
        if isinstance(node, ast.FunctionDef) or (
            is_import and "from vllm" not in ast.unparse(node)
        ):
            with contextlib.suppress(ImportError, NameError):  # Those of other formats.
                exec(compile(ast.Module([node], []), "weight_utils.py", "exec"), names)
    return names


def main():
    torch.set_num_threads(1)  # As in each of vLLM's workers.
    vllm, device = weight_utils(), torch.zeros(256 << 20, dtype=torch.uint8)
    print("ready", flush=True)
    groups = (f"file://{sys.argv[1]}{number}" for number in itertools.count())
    for line in sys.stdin:
        strategy, files, place, ranks = json.loads(line)
        if strategy == "distributed":  # They meet in a file, and send over the loopback device.
            torch.distributed.init_process_group("gloo", next(groups), rank=place, world_size=ranks)
        before, began = set(threading.enumerate()), time.time()
        if strategy in ("runai_streamer", "distributed"):
            is_distributed = strategy == "distributed"
            weights = vllm["runai_safetensors_weights_iterator"](files, False, is_distributed)
        else:
            weights = vllm["safetensors_weights_iterator"](files, False, strategy)
        for name, tensor in weights:
            if tensor.dim() == 2:
                tensor = tensor.chunk(ranks, int("o_proj" in name or "down_proj" in name))[place]
            device[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
            ended = time.time()
        del tensor, weights
        if strategy == "distributed":
            torch.distributed.destroy_process_group()
        for thread in set(threading.enumerate()) - before:
            thread.join(1)
        print(json.dumps([began, ended]), flush=True)


if __name__ == "__main__":
    main()
