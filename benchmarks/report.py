"""Results as figures and Markdown."""

import os
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple


class Targets(NamedTuple):
    floor: float | None = None  # The first release's figure.
    reach: float | None = None
    aim: float | None = None


EAGER_LOSSES = Targets(reach=4, aim=6)
HEADLINE, HEADLINE_FAMILIES = Targets(floor=5.41, reach=6, aim=12), 10


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    parts = [names[0].split(":")[1].strip() if names else platform.processor(), f"{os.cpu_count()} cores"]
    parts.append(f"Python {platform.python_version()}")
    for package in ("torch", "tensordict", "torchrl"):
        try:
            parts.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    return ", ".join(parts)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}" if seconds * scale < 999 else f"{seconds * scale:.0f} {unit}"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.0f}x" if ratio >= 100 else f"{ratio:.3g}x"


def figure(family: dict[str, Any]) -> float | None:
    """The geometric mean of the rows that both sides ran, without those that have a target of their own."""
    ratios = [row["ratio"] for row in family["rows"] if row["ratio"] and row["reach"] is None]
    return geometric_mean(ratios) if ratios else None


def _wholes(families: dict[str, Any]) -> dict[str, list[float]]:
    ratios: dict[str, list[float]] = {}
    for family in families.values():
        if family["headline"]:
            found = ratios.setdefault(family.get("part_of") or family["title"], [])
            found += [row["ratio"] for row in family["rows"] if row["ratio"]]
    return {name: found for name, found in ratios.items() if found}


def headline(families: dict[str, Any]) -> float | None:
    """The geometric mean of the families, each over all its rows."""
    return geometric_mean(map(geometric_mean, wholes.values())) if (wholes := _wholes(families)) else None


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def verdict(ratio: float | None, reach: float | None) -> str:
    return "-" if reach is None or ratio is None else f"{times(reach)}, {'met' if ratio >= reach else 'MISSED'}"


def _line(title: str, peer: str, ratios: list[float], targets: Targets) -> list[str]:
    ratio = geometric_mean(ratios) if ratios else None
    figures = [str(len(ratios)), times(ratio), times(min(ratios, default=None))]
    return [title, peer, *figures, verdict(ratio, targets.floor), verdict(ratio, targets.reach), times(targets.aim)]


def summary(families: dict[str, Any]) -> str:
    rows, wholes = [], _wholes(families)
    for family in families.values():
        peer = f"the best of {' and '.join(family['peers'])}" if family["beside_best"] else family["peers"][0]
        ratios = [row["ratio"] for row in family["rows"] if row["ratio"] and row["reach"] is None]
        rows.append(_line(family["title"], peer, ratios, Targets(family["floor"], family["reach"], family["aim"])))
        for row in family["rows"]:
            if row["reach"] is not None:
                ratios = [row["ratio"]] if row["ratio"] else []
                rows.append(_line(f"{family['title']}: {row['name']}", peer, ratios, Targets(reach=row["reach"])))
    # A target over several families applies only when all of them have run.
    if sum(family["part_of"] == "Losses" for family in families.values()) == 2 and "Losses" in wholes:
        rows.append(_line("Losses, eager: both families", "torchrl", wholes["Losses"], EAGER_LOSSES))
    ratio, targets = headline(families), HEADLINE if len(wholes) >= HEADLINE_FAMILIES else Targets()
    cells = [f"**Headline, over {len(wholes)} families**", "torchrl", "", f"**{times(ratio)}**", ""]
    rows.append([*cells, verdict(ratio, targets.floor), verdict(ratio, targets.reach), times(targets.aim)])
    return table(["Family", "Peer", "Rows", "Speed-up", "Worst row", "Floor", "Reach", "Aim"], rows)


def _cell(side: dict[str, Any]) -> str:
    return f"cannot run ({side['error']})" if side["error"] else duration(side["median"])


def details(family: dict[str, Any]) -> str:
    names = ["canter", *family["peers"]]
    timed = names if family["beside_best"] else names[:2]
    rows = [
        [
            row["name"],
            *(_cell(row["sides"][name]) for name in names),
            times(row["ratio"]),
            " / ".join(
                duration(row["sides"][name]["first"] if row["sides"][name]["median"] else None) for name in timed
            ),
        ]
        for row in family["rows"]
    ]
    return f"## {family['title']}\n\n" + table(["Row", *names, "Speed-up", "First call"], rows)


def markdown(results: dict[str, Any]) -> str:
    families = results["families"]
    return (
        "\n\n".join(
            [
                "# Benchmarks",
                results["machine"],
                summary(families),
                "![Speed-ups](chart.png)",
                *map(details, families.values()),
            ]
        )
        + "\n"
    )
