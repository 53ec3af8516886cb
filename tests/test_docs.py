"""The manual's code runs as it stands."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_python_blocks_run_in_order(page, tmp_path):
    # As in a notebook, so that workers need no `if __name__ == "__main__"`.
    result = subprocess.run([sys.executable, "-c", code_of(page)], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([\w./-]+)(?:#[\w-]*)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_make_targets_exist(page):
    rules = "\n".join(path.read_text() for path in (ROOT / "Makefile", *ROOT.glob("mk/*.mk")))
    named = re.findall(r"(?:`|^)make ([a-z][\w-]*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    assert [target for target in named if not re.search(f"^{target}:", rules, re.MULTILINE)] == []


def missing_paths(text):
    """A path is from the repository's root, the package's, or the folder that its table's heading names."""
    missing, folder = [], ""
    for line in re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE).splitlines():
        if heading := re.search(r"\| In `([\w/]+)` \|", line):
            folder = heading[1]
        elif not line.startswith("|"):
            folder = ""
        for path in re.findall(r"`([\w./-]+(?:\.py|/))`", line):
            places = ROOT, ROOT / "src/canter", ROOT / "src/canter" / folder
            # Any other folder is one in a run.
            is_source = path.endswith(".py") or any((place / path.partition("/")[0]).exists() for place in places)
            stands_for_others = "NAME" in path or path in ("__init__.py", "benchmarks/out/")
            if is_source and not stands_for_others and not any((place / path).exists() for place in places):
                missing.append(path)
    return missing


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    assert missing_paths(page.read_text(encoding="utf-8")) == []


def test_a_stale_path_is_found():
    text = "| In `graphs/` |\n| `tape.py`, `gone.py` |\n\n`tape.py`, `envs/libs/`, `envs/gone/`, `replay/`"
    assert missing_paths(text) == ["gone.py", "tape.py", "envs/gone/"]
