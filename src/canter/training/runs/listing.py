"""An algorithm's settings, for reading. Nothing here imports torch."""

import dataclasses
from dataclasses import dataclass

from canter.training.algorithms.registry import find_algorithm
from canter.training.runs.config import preset_values
from canter.training.settings.base import changed, recorded


@dataclass(frozen=True)
class Setting:
    """A setting's `default`, its line of `help`, and its `choices` if it takes only some words."""

    default: object
    help: str
    choices: tuple[str, ...] = ()


class Listing(dict[str, Setting]):
    """Settings by name, which print as a table."""

    def __repr__(self) -> str:
        heads = [f"{name} = {setting.default!r}" for name, setting in self.items()]
        width = min(max(map(len, heads), default=0), 36)
        return "\n".join(
            f"{head:<{width}}  {setting.help}" + f": {', '.join(setting.choices)}" * bool(setting.choices)
            for head, setting in zip(heads, self.values(), strict=True)
        )


def settings(algorithm: str, env: str = "", preset: str = "default") -> Listing:
    """The settings of the `algorithm` of that name, as a dict that prints as a table.

    Each has a `default`, `help` and `choices`. With the name of an `env`, the defaults are those that the `preset`
    gives it, and any settings of its kind of env are there too.
    """
    kind = find_algorithm(algorithm, env).settings
    values = recorded(changed(kind(), preset_values(algorithm, env, preset)))
    return Listing(
        (field.name, Setting(values[field.name], field.metadata["help"], tuple(field.metadata["choices"])))
        for field in dataclasses.fields(kind)
    )
