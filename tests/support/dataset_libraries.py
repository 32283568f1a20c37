"""Mosaic's `streaming`, `litdata` and `deltalake`, as `.ci/install-dataset-libraries` has them.

Importing one takes seconds, so a test file writes all that it needs in one call.

`datasets` is there too, but not its audio codec, which needs FFmpeg and CUDA. Read a folder of
clips with `load_dataset("audiofolder", …, streaming=True)["train"].with_format("arrow")`, and
write clips with `cast_column("audio", Audio(decode=False))`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.tools import library, missing

FOLDER = Path(__file__).parents[2] / ".ci/tools/dataset-libraries"
ENV = {
    "PYTHONPATH": str(FOLDER),
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


def are_installed():
    return (FOLDER / "installed").exists()


def run_with_libraries(script: str, *args) -> str:
    """Run Python source with `args` as `sys.argv[1:]`, and return what it printed."""
    if not are_installed():
        missing("The folder of dataset libraries")
    library("torch")
    with tempfile.TemporaryDirectory() as home:  # For their caches.
        program = Path(home, "program.py")  # LitData's workers import it again.
        program.write_text(script)
        places = {"HOME": home, "TMPDIR": home, "HF_HOME": home}
        done = subprocess.run(
            [sys.executable, program, *map(str, args)],
            env=os.environ | ENV | places,
            cwd=home,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    return done.stdout
