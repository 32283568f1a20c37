"""The cells as Markdown, as figures and as JSON."""

from dataclasses import asdict

from benchmarks.common.figure import Figure
from benchmarks.fidelity.cells import BYTES_TOLERANCE, MOST_RANK_BYTES, REQUESTS_FACTOR
from benchmarks.fidelity.loaders import AU_BAR_PERCENT
from raydlio.units import MIB

_COLUMNS = (
    *("Loader", "Storage", "raydlio AU", "Peer AU", "Gap", "Verdicts", "Peer short of CPU"),
    *("Planted cause", "Diagnosis", "MiB read", "Reads", "Look-ups"),
    *("Bytes ratio", "Requests ratio", "Targets"),
)


def _line(values):
    return f"| {' | '.join(values)} |"


def header():
    return f"{_line(_COLUMNS)}\n|{'---|' * len(_COLUMNS)}"


def row(cell):
    """Pairs are raydlio's, then the peer's."""
    sides = (cell.ours, cell.peer)
    met = "AU not judged" if cell.peer_short_of_cpu else "met"
    verdicts = (cell.ours.passed, cell.peer.au_percent >= AU_BAR_PERCENT)
    return _line(
        [
            cell.loader,
            cell.condition,
            *(f"{side.au_percent:.1f}" for side in sides),
            f"{cell.gap:+.1f}",
            " / ".join("pass" if passed else "fail" for passed in verdicts),
            f"{'yes' if cell.peer_short_of_cpu else 'no'} ({cell.peer.cpu_wait_s * 1000:.1f} ms)",
            " or ".join(cell.causes),
            cell.ours.bottleneck,
            " / ".join(f"{side.bytes_read / 2**20:.1f}" for side in sides),
            " / ".join(f"{side.reads:,}" for side in sides),
            " / ".join(f"{side.lookups:,}" for side in sides),
            f"{cell.bytes_ratio:.2f}",
            f"{cell.requests_ratio:.2f}",
            f"**missed**: {', '.join(cell.misses)}" if cell.misses else met,
        ]
    )


def summary(cells):
    judged = [cell for cell in cells if not cell.peer_short_of_cpu]
    below = [cell for cell in cells if not cell.ours.passed]

    def missing(target):
        return sum(target in cell.misses for cell in cells)

    traffic = sum(cell.judges_traffic for cell in cells)
    largest = f" (largest gap {max(abs(cell.gap) for cell in judged):.1f})" if judged else ""
    return (
        f"AU is within its tolerance in {len(judged) - missing('AU')} of "
        f"{len(judged)} cells{largest}; {len(cells) - len(judged)} more were short of CPU. "
        f"False passes: {missing('false pass')}. The diagnosis is right in "
        f"{len(below) - missing('diagnosis')} of {len(below)} cells below the bar."
    ) + (
        f" Of {traffic} cells, bytes are within {BYTES_TOLERANCE:.0%} in "
        f"{traffic - missing('bytes')}, and requests within a factor of {REQUESTS_FACTOR} in "
        f"{traffic - missing('requests')}."
        if traffic
        else ""
    )


def figure(cell):
    return Figure(
        f"AU, {cell.loader}, {cell.condition}",
        cell.ours.au_percent,
        "%",
        peer="the real loader",
        peer_value=cell.peer.au_percent,
        passed=not cell.misses,
    )


def peak_memory(cells):
    for name in dict.fromkeys(cell.loader for cell in cells if cell.is_large):
        peak = max(cell.ours.rank_memory_bytes for cell in cells if cell.loader == name)
        yield Figure(
            f"A rank's peak memory, {name}", peak / MIB, "MiB", passed=peak < MOST_RANK_BYTES
        )


def totals(cells):
    def share(what, among, holds):
        return Figure(what, f"{sum(map(holds, among))} of {len(among)}")

    yield share(
        "Cases that pass or fail as with the real loader",
        cells,
        lambda cell: cell.ours.passed == (cell.peer.au_percent >= AU_BAR_PERCENT),
    )
    yield share(
        "Failing cases in which raydlio named the fault",
        [cell for cell in cells if not cell.ours.passed],
        lambda cell: "diagnosis" not in cell.misses,
    )
    yield share(
        "Cases with the AU within tolerance",
        [cell for cell in cells if not cell.peer_short_of_cpu],
        lambda cell: "AU" not in cell.misses,
    )
    traffic = [cell for cell in cells if cell.judges_traffic]
    gap_percent = 100 * max(abs(cell.bytes_ratio - 1) for cell in traffic)
    yield Figure("The largest difference in bytes read, where judged", gap_percent, "%")
    ratios = [cell.requests_ratio for cell in traffic]
    what = "Requests as a multiple of the real loader's, where judged"
    yield Figure(what, f"{min(ratios):.2f} to {max(ratios):.2f}")


def document(cell, with_requests):
    saved = asdict(cell) | {
        "gap": cell.gap,
        "bytes_ratio": cell.bytes_ratio,
        "requests_ratio": cell.requests_ratio,
        "peer_short_of_cpu": cell.peer_short_of_cpu,
        "misses": cell.misses,
    }
    if not with_requests:
        del saved["ours"]["requests"], saved["peer"]["requests"]
    return saved
