"""Keeps a benchmark, and its peers, from the user's cluster, keys and proxies, and offline."""

import os

_USERS_OWN = ("RAY_", "RAYDLIO_", "AWS_", "S3_", "S3DLIO_", "DLIO_")


def isolate(home):
    """`home` is a short path, since those of Ray's sockets may have only 107 bytes."""
    for name in list(os.environ):
        if name.startswith(_USERS_OWN) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each peer would compile its framework.
    # Without this file, the head of a Ray cluster asks the cloud metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        HOME=str(home),
        RAY_TMPDIR=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        AWS_EC2_METADATA_DISABLED="true",
        NO_GCE_CHECK="true",
        HF_HOME=str(home / "huggingface"),
        HF_HUB_OFFLINE="1",
        HF_DATASETS_OFFLINE="1",
    )
