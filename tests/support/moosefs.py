"""A real network filesystem, mounted twice: two clients, each with caches of its own.

Its servers and clients run in a network namespace of their own, and end with the test.
"""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.command import eventually
from tests.support.slow_filesystem import require_fuse
from tests.support.storages import Place, running
from tests.support.tools import SBIN, missing, program

_ADDRESS = "10.99.0.1"  # The master refuses a chunk server on 127/8.
_CACHES = ",".join(f"mfs{each}cacheto=30" for each in ("attr", "entry", "direntry", "negentry"))
_SCRIPT = f"""
ip link set lo up && ip address add {_ADDRESS}/32 dev lo
mfsmaster -f -c master.cfg start &
until mfschunkserver -f -c chunks.cfg start; do sleep 0.2; done &
for point in a b; do
  until mfsmount -f -H {_ADDRESS} -o {_CACHES} "$PWD/$point"; do sleep 0.2; done &
done
wait
"""


@contextlib.contextmanager
def moosefs():
    require_fuse()
    if os.geteuid():
        missing("root, for a network namespace,")
    for name in ("mfsmaster", "mfschunkserver", "mfsmount", "ip"):
        program(name)
    with tempfile.TemporaryDirectory(prefix="moosefs-") as name:
        folder = Path(name)
        _configure(folder)
        points = [str(folder / each) for each in "ab"]
        namespace = ["unshare", "--net", "--pid", "--fork", "--kill-child"]
        command = [*namespace, "sh", "-c", f"cd {folder}; exec >log 2>&1\n{_SCRIPT}"]
        try:
            with running(command, lambda: all(map(os.path.ismount, points)), {"PATH": SBIN}):
                eventually(lambda: os.statvfs(points[0]).f_bavail)  # The chunk server has joined.
                yield Place(points)
        finally:
            for point in points:
                subprocess.run(["fusermount3", "-u", "-z", "-q", point], check=False)


def _configure(folder):
    for name in ("a", "b", "master", "server", "chunks"):
        (folder / name).mkdir()
    user = "WORKING_USER = root\nWORKING_GROUP = root\nLOCK_MEMORY = 0\nNICE_LEVEL = 0\n"
    files = {
        "master/metadata.mfs": "MFSM NEW",
        "exports.cfg": f"{_ADDRESS} / rw,alldirs,admin,maproot=0:0\n",
        "disks.cfg": f"{folder}/chunks\n",
        "master.cfg": f"{user}DATA_PATH = {folder}/master\n"
        f"EXPORTS_FILENAME = {folder}/exports.cfg\n",
        "chunks.cfg": f"{user}DATA_PATH = {folder}/server\nHDD_CONF_FILENAME = {folder}/disks.cfg\n"
        f"MASTER_HOST = {_ADDRESS}\nMASTER_RECONNECTION_DELAY = 1\n",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
