"""Prints docs/api.md from the docstrings."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from typing import Any

import tf_hooks
from tf_hooks import testing


def _signature(name: str, thing: Any) -> str:
    try:
        parameters = inspect.signature(thing).parameters.values()
    except ValueError:
        return name
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return name + str(inspect.Signature(plain))


def _members(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        function = getattr(member, "__func__", member)
        if name.startswith("_") or not (inspect.isfunction(function) or isinstance(member, property)):
            continue
        if function.__doc__:
            shown = name if isinstance(member, property) else _signature(name, getattr(kind, name))
            yield f"- `{shown}`: {' '.join(function.__doc__.split())}"


def _entry(prefix: str, name: str, thing: Any) -> str:
    if thing.__name__ != name:
        return f"### {prefix}{name}\n\nAnother name for `{thing.__name__}`.\n"
    text = re.sub(r"(?m)^    (\w+): ", r"- `\1`: ", inspect.cleandoc(thing.__doc__))
    members = "\n".join(_members(thing)) if inspect.isclass(thing) else ""
    return f"### {prefix}{name}\n\n`{_signature(name, thing)}`\n\n{text}\n\n{members}".rstrip() + "\n"


def render() -> str:
    parts = [
        "# API reference\n\n`make docs` builds this page from the docstrings. The examples use the `model`, "
        "`build_model`, `x` and `y` of the README.\n"
    ]
    for prefix, module in (("", tf_hooks), ("testing.", testing)):
        parts.append(f"## {module.__name__}\n")
        things = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        parts += [_entry(prefix, name, thing) for name, thing in things.items() if callable(thing)]
    return "\n".join(parts)


if __name__ == "__main__":
    print(render(), end="")
