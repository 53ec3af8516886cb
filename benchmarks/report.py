"""Results as figures and Markdown."""

import os
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import geometric_mean
from typing import Any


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


def _wholes(families: dict[str, Any]) -> list[float]:
    ratios: dict[str, list[float]] = {}
    for family in families.values():
        if family["headline"]:
            found = ratios.setdefault(family.get("part_of") or family["title"], [])
            found += [row["ratio"] for row in family["rows"] if row["ratio"]]
    return [geometric_mean(found) for found in ratios.values() if found]


def headline(families: dict[str, Any]) -> float | None:
    """The geometric mean of the families, each over all its rows."""
    return geometric_mean(wholes) if (wholes := _wholes(families)) else None


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def _verdict(ratio: float | None, reach: float | None) -> str:
    return "-" if reach is None or ratio is None else f"{times(reach)}, {'met' if ratio >= reach else 'MISSED'}"


def summary(families: dict[str, Any]) -> str:
    rows = []
    for family in families.values():
        ratios = [row["ratio"] for row in family["rows"] if row["ratio"] and row["reach"] is None]
        cells = [family["title"], family["peers"][0], str(len(ratios)), times(figure(family))]
        rows.append(
            [
                *cells,
                times(min(ratios, default=None)),
                _verdict(figure(family), family["reach"]),
                times(family["aim"]),
            ]
        )
        for row in family["rows"]:
            if row["reach"] is not None:
                ratio = times(row["ratio"])
                name = f"{family['title']}: {row['name']}"
                rows.append([name, family["peers"][0], "1", ratio, ratio, _verdict(row["ratio"], row["reach"]), "-"])
    counted = len(_wholes(families))
    rows.append(
        [
            f"**Headline, over {counted} families**",
            "torchrl",
            "",
            f"**{times(headline(families))}**",
            "",
            "",
            "",
        ]
    )
    return table(["Family", "Peer", "Rows", "Speed-up", "Worst row", "Reach", "Aim"], rows)


def _cell(side: dict[str, Any]) -> str:
    return f"cannot run ({side['error']})" if side["error"] else duration(side["median"])


def details(family: dict[str, Any]) -> str:
    names = ["canter", *family["peers"]]
    rows = [
        [
            row["name"],
            *(_cell(row["sides"][name]) for name in names),
            times(row["ratio"]),
            " / ".join(
                duration(row["sides"][name]["first"] if row["sides"][name]["median"] else None) for name in names[:2]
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
