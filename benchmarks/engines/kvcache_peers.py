"""Runs LMCache's or vLLM's own file I/O. It needs nothing of raydlio, and is run by its path.

The arguments are the engine and, for vLLM, its package's folder. Each line of input has the
keywords of `measure` as JSON, and each line of output its answer.
"""

import importlib.util
import json
import logging
import mmap
import os
import re
import select
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

MODEL = "model"
SETTLE_S = 1.5
"""Longer than the mount caches a name."""


class LmCache:
    """The client behind the `fs_native` adapter, with that adapter's defaults."""

    def __init__(self, folder, direct):
        from lmcache.lmcache_fs import LMCacheFSClient
        from lmcache.v1.distributed.l2_adapters.fs_native_l2_adapter import FSNativeL2AdapterConfig
        from lmcache.v1.multiprocess.config import MPServerConfig

        self.chunk_tokens = MPServerConfig.chunk_size
        config = FSNativeL2AdapterConfig(folder)
        self._client = LMCacheFSClient(
            folder,
            config.num_workers,
            use_odirect=direct or config.use_odirect,
            num_read_workers=config.num_read_workers,
        )
        self.close = self._client.close

    def name(self, digest):
        from lmcache.v1.distributed.api import ObjectKey
        from lmcache.v1.distributed.key_codec import encode_storage_key

        return encode_storage_key(ObjectKey(digest, MODEL, ObjectKey.ComputeKVRank(1, 0, 1, 0)))

    def serve(self, requests, memory, size, is_write):
        client = self._client
        move = client.submit_batch_set if is_write else client.submit_batch_get
        looking = {client.submit_batch_exists(names): (names, at) for names, at in requests}
        left = len(requests)
        while left:
            select.select([client.event_fd()], [], [], 1)
            for number, is_done, error, each in client.drain_completions():
                names, offsets = looking.pop(number, (None, None))
                if not is_done or (not is_write and not all(each)):
                    sys.exit(f"LMCache failed: {error}")
                if names:
                    move(names, [memory[at : at + size] for at in offsets])
                else:
                    left -= 1


class Vllm:
    """Its file I/O, thread pool and names, put together as its `fs` tier does.

    The package cannot be imported without CUDA, so those three files are loaded by their paths, and
    the I/O takes its Python route.
    """

    def __init__(self, folder, direct):
        package = Path(sys.argv[2])
        offload = package / "v1/kv_offload"
        sys.modules["vllm.fs_io_C"] = None
        sys.modules["vllm.logger"] = SimpleNamespace(init_logger=logging.getLogger)
        sys.modules["vllm.v1.kv_offload.base"] = MagicMock(
            get_offload_block_hash=lambda key: key, get_offload_group_idx=lambda key: 0
        )
        for name in (
            "vllm.v1.kv_offload.tiering.base",
            "vllm.distributed.kv_transfer.kv_connector.v1.offloading.canonical_mapping",
        ):
            sys.modules[name] = MagicMock()
        self._io = _module(offload / "tiering/fs/io.py")
        self.chunk_tokens = _default(package / "config/cache.py", "DEFAULT_BLOCK_SIZE")
        manager = offload / "tiering/fs/manager.py"
        threads = [_default(manager, f"n_{verb}_threads") for verb in ("read", "write")]
        self._pool = _module(offload / "tiering/fs/thread_pool.py").DualQueueThreadPool(*threads)
        mapper = _module(offload / "file_mapper.py").FileMapper
        self.name = mapper(folder, MODEL, self.chunk_tokens, *[1] * 5, 0, "bfloat16").get_file_name
        self._direct, self.close = self._io.probe_o_direct(folder), self._pool.shutdown

    def serve(self, requests, memory, size, is_write):
        move = self._io.batch_store_block if is_write else self._io.batch_load_block
        submit = self._pool.enqueue_store if is_write else self._pool.enqueue_load
        for number, (paths, offsets) in enumerate(requests):
            if [os.path.exists(path) for path in paths] != [not is_write] * len(paths):
                sys.exit("vLLM's look-up failed.")
            submit(number, 1, [lambda p=paths, o=offsets: move(p, memory, o, size, self._direct)])
        self._pool.wait_idle()
        if not all(job.success for job in self._pool.get_finished()):
            sys.exit("vLLM's I/O failed.")


def _module(path):
    spec = importlib.util.spec_from_file_location(f"peer_{path.stem}", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _default(path, name):
    return int(re.search(rf"{name}: \S+ = (\d+)", path.read_text())[1])


def measure(folder, direct, token_bytes, prompts, tokens):
    """All prompts arrive at once, and are written. Then they arrive again, and are read."""
    os.mkdir(folder)
    engine = {"lmcache": LmCache, "vllm": Vllm}[sys.argv[1]](folder, direct)
    chunks, size = tokens // engine.chunk_tokens, token_bytes * engine.chunk_tokens
    memory = memoryview(mmap.mmap(-1, prompts * chunks * size))
    memory[:] = os.urandom(len(memory))
    requests = [
        (
            [engine.name(os.urandom(32)) for _ in range(chunks)],
            [(prompt * chunks + chunk) * size for chunk in range(chunks)],
        )
        for prompt in range(prompts)
    ]
    figures = {"bytes": len(memory), "began_at": time.time()}
    for verb in ("write", "read"):
        time.sleep(SETTLE_S * (verb == "read"))
        began = time.perf_counter()
        engine.serve(requests, memory, size, verb == "write")
        figures[f"{verb}_s"] = time.perf_counter() - began
    engine.close()
    return figures | {"ended_at": time.time()}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(measure(**json.loads(line))), flush=True)
