"""How long `raydlio demo` takes, from the command to its exit, against its limit of 30 s."""

import statistics
import subprocess
import sys
import tempfile
import time

LIMIT_S = 30


def main():
    durations_s = []
    for _ in range(3):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            began = time.monotonic()
            command = [sys.executable, "-m", "raydlio", "demo"]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            durations_s.append(time.monotonic() - began)
    median_s = statistics.median(durations_s)
    print(
        f"{median_s:.1f} s ({min(durations_s):.1f} to {max(durations_s):.1f}), "
        f"{median_s / LIMIT_S:.2f} of the limit"
    )


if __name__ == "__main__":
    main()
