"""Mount a folder with faults, for use by hand. Ctrl-C or SIGTERM unmounts it.

    python -m tests.support.faulty_mount FOLDER MOUNT --cap 20MB --outage-at 10 --outage-for 5

Times are in seconds, and count from the mount. SIGUSR1 turns the faults on and starts that clock
anew; SIGUSR2 turns them off.
"""

import argparse
import math
import signal
from datetime import datetime

from raydlio.units import parse_bytes
from tests.support.damage import LOST_WRITES, WRONG_BYTES, Damage
from tests.support.delays import Behaviour, Spell
from tests.support.slow_filesystem import slow_filesystem


def build_parser():
    parser = argparse.ArgumentParser(
        "python -m tests.support.faulty_mount",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder")
    parser.add_argument("mount")

    def add(flag, kind, default, text):
        metavar = {float: "S", int: "N", parse_bytes: "SIZE"}[kind]
        parser.add_argument(flag, type=kind, default=default, metavar=metavar, help=text)

    add("--cap", parse_bytes, None, "bytes a second, of reads and writes together")
    add("--latency", float, 0.0, "of each read and write")
    add("--metadata", float, 0.0, "of each look-up and open")
    add("--tail-every", int, 0, "one in N reads and writes takes --tail longer")
    add("--tail", float, 1.0, "default: 1")
    add("--slow-host", int, None, "the id of a process: it and its descendants get --slow-host-cap")
    add("--slow-host-cap", parse_bytes, 10**6, "default: 1MB")
    for name, text, for_s in (
        ("outage", "nothing is answered", 5.0),
        ("slowdown", "the cap falls to --slowdown-cap", math.inf),
        ("errors", "reads and writes fail with EIO", 5.0),
    ):
        add(f"--{name}-at", float, None, f"from then on, {text}")
        add(f"--{name}-for", float, for_s, f"default: {for_s:g}")
    add("--slowdown-cap", parse_bytes, 10**6, "default: 1MB")
    parser.add_argument("--damage", choices=LOST_WRITES + WRONG_BYTES, help="see damage.py")
    parser.add_argument("--damage-share", type=float, default=1.0, help="of the files; default: 1")
    parser.add_argument("--off", action="store_true", help="start healthy, and wait for SIGUSR1")
    return parser


def behaviour_of(given):
    def spell(name):
        at_s = getattr(given, f"{name}_at")
        return None if at_s is None else Spell(at_s, getattr(given, f"{name}_for"))

    return Behaviour(
        bytes_per_s=given.cap,
        latency_s=given.latency,
        metadata_s=given.metadata,
        tail_every=given.tail_every,
        tail_s=given.tail,
        slow_host_pid=given.slow_host,
        slow_host_bytes_per_s=given.slow_host_cap,
        outage=spell("outage"),
        slowdown=spell("slowdown"),
        slowdown_bytes_per_s=given.slowdown_cap,
        errors=spell("errors"),
        damage=Damage(given.damage, given.damage_share) if given.damage else None,
    )


def main():
    given = build_parser().parse_args()
    switches = {signal.SIGUSR1: behaviour_of(given), signal.SIGUSR2: Behaviour()}
    awaited = {*switches, signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    options = {"writable": True, "remote": True, "at": given.mount}
    with slow_filesystem(given.folder, Behaviour(), **options) as storage:
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        number = signal.SIGUSR2 if given.off else signal.SIGUSR1
        while number in switches:
            at = datetime.fromtimestamp(storage.behave(switches[number]))
            state = "on" if number == signal.SIGUSR1 else "off"
            print(f"{at:%H:%M:%S} faults are {state}", flush=True)
            number = signal.sigwait(awaited)


if __name__ == "__main__":
    main()
