"""Which of a reward function's arguments gets what: Canter's form takes one reply, and TRL's takes lists."""

import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from canter.errors import InputError, suggest
from canter.llm.calls import Call
from canter.llm.prompts import PROMPT_FIELDS, brief

_ROLES = ("prompt", "response")
_LISTS = ("prompts", "completions", "completion_ids")


@dataclass(frozen=True)
class Shown:
    """What a function may see of one reply. `completion` is the reply in TRL's form, and `fields` are the prompt's."""

    prompt: object
    response: object
    completion: object
    tokens: object
    fields: Mapping[str, object]
    on_request: Mapping[str, object] = field(default_factory=dict)  # Kept from a function that takes any keyword.

    def __str__(self) -> str:
        return f"the prompt {brief(self.prompt)} and the response {brief(self.response)}"


class UserFunction:
    """A function in either form. `role` is what errors call it."""

    def __init__(self, function: Callable[..., object], role: str) -> None:
        self.function, self.role = function, role
        self.lists: bool | None = None  # Whether it takes them, once a call has shown that.
        try:
            every = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise self._misfit() from None
        self._named = {p.name: p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self._positional = [p.name for p in every if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._takes_more, self._takes_all = (
            any(p.kind is kind for p in every)
            for kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        )
        if not self.takes_lists(()):
            self._roles(())

    def _misfit(self) -> InputError:
        lists = ", or as in TRL a list named completions" if self.role.startswith("reward") else ""
        return InputError(f"The {self.role} function must take the prompt and the response{lists}.")

    def takes_lists(self, fields: Collection[str]) -> bool:
        if self.lists is not None:
            return self.lists
        if not self.role.startswith("reward") or any(x in self._named and x not in fields for x in _ROLES):
            return False
        own = [name for name in self._named if name not in fields or name in self._positional[:2]]
        return any(name in _LISTS for name in own) or (self._takes_all and not (self._named or self._takes_more))

    def _roles(self, fields: Collection[str]) -> dict[str, str]:
        """The arguments that get the prompt and the response: those so named, or else the first two."""
        first = [*self._positional, *["*0", "*1"] * self._takes_more][:2]
        free = [name for name in first if name not in _ROLES]
        # A field of that name, asked for after two arguments with names of their own, is the field.
        stands_in = any(name not in fields for name in free)
        roles = {x: x for x in _ROLES if x in self._named and (x in first or not (x in fields and stands_in))}
        if "response" in roles:
            free = [x for x in free if x in PROMPT_FIELDS or (x == first[0] and x not in fields)]
        absent = [role for role in _ROLES if role not in roles]
        roles.update(zip(free, absent, strict=False))
        if "response" not in roles.values():
            raise self._misfit()
        return roles

    def may_take_one(self, fields: Collection[str]) -> bool:
        """Whether its first two arguments could well be the prompt and the response, whatever their names."""
        first = self._positional[:2]
        return len(first) == 2 and first[0] not in _LISTS[1:] and not any(name in fields for name in first)

    def check(self, fields: Collection[str], for_one: Collection[str] = (), for_lists: Collection[str] = ()) -> None:
        """That every argument without a default has a value. Each form may be offered more than the `fields`."""
        roles = {} if self.takes_lists(fields) else self._roles(fields)
        offered = [*roles, *for_one] if roles else [*_LISTS, *for_lists]
        if any(role == "response" and name != role and name in fields for name, role in roles.items()):
            taken = " and ".join(f"{name} gets the {role}" for name, role in roles.items())
            warnings.warn(
                f"In the {self.role} function, {taken}. For the field, name the reply response.", stacklevel=2
            )
        for name, parameter in self._named.items():
            if parameter.default is parameter.empty and name not in fields and name not in offered:
                hint = suggest(name, fields)
                raise InputError(f"The {self.role} function takes {name!r}, which the prompts lack. {hint}".rstrip())

    def for_one(self, reply: Shown) -> Call:
        roles = {name: getattr(reply, role) for name, role in self._roles(reply.fields).items()}
        asked = {name: value for name, value in reply.on_request.items() if name in self._named}
        # An argument whose default is a number does not ask for a list.
        asked = {
            name: x
            for name, x in asked.items()
            if not (isinstance(x, list) and isinstance(self._named[name].default, int))
        }
        return self._call({**asked, **reply.fields, **roles}, roles)

    def for_all(self, replies: Sequence[Shown], more: Mapping[str, object]) -> Call:
        lists: dict[str, object] = {name: [reply.fields[name] for reply in replies] for name in replies[0].fields}
        lists.update(more, prompts=[x.prompt for x in replies], completions=[x.completion for x in replies])
        return self._call({**lists, "completion_ids": [reply.tokens for reply in replies]}, ())

    def _call(self, values: dict[str, object], by_place: Collection[str]) -> Call:
        """A decorator may know the first arguments by other names, so those go by place."""
        leading = []
        for name in [*self._positional, "*0", "*1"]:
            only_so = name in self._named and self._named[name].kind is inspect.Parameter.POSITIONAL_ONLY
            if name not in values or not (name in by_place or only_so):
                break
            leading.append(values.pop(name))
        keywords = {name: value for name, value in values.items() if self._takes_all or name in self._named}
        return functools.partial(self.function, *leading, **keywords)
