"""Running a script whose imports of `torchrl` get Canter."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from canter.errors import InputError

_SHIM = str(Path(__file__).with_name("shim"))


def check_script(script: Path) -> None:
    if not script.is_file():
        raise InputError(f"There is no script {script}.")
    if script.suffix == ".ipynb":
        raise InputError(f"{script} is a notebook. Make a script of it with: jupyter nbconvert --to script")
    if "torchrl" in sys.modules:
        raise InputError("This process has imported TorchRL already, so a script would get that.")


def run(script: Path, arguments: Sequence[str]) -> None:
    """As `python script arguments` would."""
    # Workers of `multiprocessing` get the path, and any other process the variable.
    sys.path[:1] = [_SHIM, str(script.resolve().parent)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_SHIM, os.environ.get("PYTHONPATH")]))
    sys.argv = [str(script), *arguments]
    runpy.run_path(str(script), run_name="__main__")
