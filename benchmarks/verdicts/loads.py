"""What each kind's job asks of the storage. The faults and the answers follow from these."""

HOSTS = ("h1", "h2")
"""Each has one rank. A slow host is always the second."""

STEP_S = 0.04
FILE_BYTES = 100_000
FILES = 800
READERS = 2
"""A rank reads one file a step, so a read may take `READERS * STEP_S`: 80 ms."""
ACCELERATOR_BYTES_PER_S = FILE_BYTES / STEP_S

CHUNK_BYTES = 64 << 10
REQUESTS_PER_S = 6
CHUNKS_A_REQUEST = 5
"""On average it reads three, and writes two."""
RECOMPUTE_CHUNK_S = 0.05
"""So a request must get its three chunks within 150 ms."""

MODEL_SCALE = 0.002
MODEL_BYTES = 32e6

BYTES_PER_S = {
    "training": len(HOSTS) * ACCELERATOR_BYTES_PER_S,
    "kvcache": REQUESTS_PER_S * CHUNKS_A_REQUEST * CHUNK_BYTES,
    "checkpoint": 8e6,
    "model-load": 10e6,
}
"""What the first two need. The others take all that they get, and healthy storage gives this."""
