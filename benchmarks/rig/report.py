"""Turn the timings into tables and a chart."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from rig import targets
from rig.sections import ALONE, OTHERS
from rig.targets import Timings

_COLORS = {"Horovod": "C1", "Gloo": "C0", "DDP": "C9", "MPICH": "C2", "TorchDistributor": "C4"}


def tables(results: Mapping[str, Timings]) -> str:
    return "\n".join([*_times(results), "", *_verdicts(results), ""])


def chart(results: Mapping[str, Timings], path: Path) -> None:
    """Draw each peer's time over hvrun's."""
    from matplotlib.figure import Figure

    shown = {
        work: timings
        for work, timings in results.items()
        if timings.keys() & _COLORS.keys()
        and (not work.startswith(tuple(OTHERS)) or "16 M" in work)
    }
    figure = Figure((8, 1.2 + 0.24 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for peer, color in _COLORS.items():
        points = [(_ratio(t, peer), row) for row, t in enumerate(shown.values()) if peer in t]
        if points:
            axes.scatter(*zip(*points, strict=True), color=color, label=peer, zorder=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="hvrun's speed as a multiple of the peer's (1: level)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(shown)), list(shown))
    axes.invert_yaxis()
    axes.grid(color="0.9")
    figure.legend(loc="outside upper center", ncols=len(_COLORS), frameon=False)
    figure.savefig(path, dpi=110)


def _ratio(timings: Timings, peer: str) -> float:
    """Horovod needs older frameworks: its step counts as hvrun's plain one plus what it adds."""
    theirs = timings[peer]
    if peer == "Horovod" and peer + ALONE in timings:
        theirs = theirs - timings[peer + ALONE] + timings["hvrun" + ALONE]
    return float(np.median(theirs / timings["hvrun"]))


def _times(results: Mapping[str, Timings]) -> Iterator[str]:
    yield "| Work | Median times |\n|---|---|"
    for work, timings in results.items():
        cells = (f"{name} {_duration(np.median(each))}" for name, each in _sorted(timings))
        yield f"| {work} | {', '.join(cells)} |"


def _sorted(timings: Timings) -> list[tuple[str, np.ndarray]]:
    return sorted(timings.items(), key=lambda item: (not item[0].startswith("hvrun"), item[0]))


def _verdicts(results: Mapping[str, Timings]) -> Iterator[str]:
    yield "| Work | Measure | Median | Middle half of the rounds | Target | Met |"
    yield "|---|---|---:|---:|---:|---|"
    for target in targets.everything():
        if target.work in results:
            low, value, high = np.percentile(target.figure(results[target.work]), [25, 50, 75])
            goal = f"{'≤' if target.is_ceiling else '≥'} {target.goal:.3g}"
            figures = f"{value:.3g} | {low:.3g} to {high:.3g} | {goal}"
            verdict = "yes" if target.is_met(value) else "**no**"
            yield f"| {target.work} | {target.measure} | {figures} | {verdict} |"


def _duration(seconds: float) -> str:
    for unit, factor in (("µs", 1e6), ("ms", 1e3)):
        if seconds * factor < 999.5:
            return f"{seconds * factor:.3g} {unit}"
    return f"{seconds:.3g} s"
