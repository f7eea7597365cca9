"""`WarmStartSettings`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from tf_hooks.common import checks
from tf_hooks.core.api.values import Variable, is_variable
from tf_hooks.storage import urls
from tf_hooks.warm_starting import source_paths
from tf_hooks.warm_starting.vocab_info import VocabInfo

Selector: TypeAlias = str | re.Pattern[str] | Variable
Selection: TypeAlias = Selector | Sequence[Selector] | None
Renames: TypeAlias = Mapping[str, str] | Callable[[str], str | None]
Transform: TypeAlias = Callable[[Variable, np.ndarray], npt.ArrayLike | None]


@dataclasses.dataclass(frozen=True)
class WarmStartSettings:
    """The arguments of `warm_start` for one source, checked.

    ```python
    tf_hooks.WarmStartSettings("runs/old", vars_to_warm_start=["hidden/"], on_mismatch="skip")
    ```

    Attributes:
        ckpt_to_initialize_from: A file, checkpoint prefix or folder.
        vars_to_warm_start: A regular expression, a list of those or of variables, or None for only the
            variables that have a vocabulary.
        var_name_to_vocab_info: The `VocabInfo` of each variable whose vocabulary has changed.
        var_name_to_prev_var_name: Names in the source, as a mapping or a function.
        transform: `transform(variable, array)` returns the array to load.
        on_missing: "raise" or "skip", for a name that the source lacks.
        on_mismatch: "raise" or "skip", for a shape that differs or a layer that is refused.
        training_state: Also take the global step and the optimizer's slots.
        dry_run: Only report, for all sources of the call.
        prefix: What the source's names start with, such as "backbone/". Only those names are looked at.

    Raises:
        ValueError: If an argument has a value that it cannot take.
        TypeError: If a function, a mapping or `prefix` is of the wrong type.
    """

    ckpt_to_initialize_from: checks.PathLike
    vars_to_warm_start: Selection = ".*"
    var_name_to_vocab_info: Mapping[str, VocabInfo] | None = None
    var_name_to_prev_var_name: Renames | None = None
    _: dataclasses.KW_ONLY
    transform: Transform | None = None
    on_missing: str = "raise"
    on_mismatch: str = "raise"
    training_state: bool = False
    dry_run: bool = False
    prefix: str | None = None

    def __post_init__(self) -> None:
        path = source_paths.checked("ckpt_to_initialize_from", self.ckpt_to_initialize_from)
        if not urls.is_local(path):
            # Without its secrets, since settings get printed.
            object.__setattr__(self, "ckpt_to_initialize_from", path)
        for item in self.selectors:
            if is_variable(item):
                continue
            try:
                re.compile(item)  # type: ignore[type-var]
            except (re.error, TypeError) as error:
                raise ValueError(
                    f"vars_to_warm_start must be a regular expression, a list of those or of variables, or None "
                    f"({error}). Received: {item!r}."
                ) from None
        vocabularies, names = self.var_name_to_vocab_info or {}, self.var_name_to_prev_var_name or {}
        if not isinstance(vocabularies, Mapping) or not all(isinstance(v, VocabInfo) for v in vocabularies.values()):
            raise TypeError(f"var_name_to_vocab_info must map names to VocabInfo. Received: {vocabularies!r}.")
        if not callable(names) and not (isinstance(names, Mapping) and all(isinstance(v, str) for v in names.values())):
            raise TypeError(
                f"var_name_to_prev_var_name must map names to names, or be a function. Received: {names!r}."
            )
        checks.function("transform", self.transform, optional=True)
        checks.one_of("on_missing", self.on_missing, ("raise", "skip"))
        checks.one_of("on_mismatch", self.on_mismatch, ("raise", "skip"))
        if self.prefix is not None and not isinstance(self.prefix, str):
            raise TypeError(f"prefix must be text, such as 'backbone/', or None. Received: prefix={self.prefix!r}.")

    @property
    def selectors(self) -> list[Selector]:
        """`vars_to_warm_start` as a list."""
        given = self.vars_to_warm_start
        if given is None:
            return []
        if isinstance(given, Sequence) and not isinstance(given, str):
            return list(given)
        return [given]


def as_settings(source: checks.PathLike | WarmStartSettings) -> WarmStartSettings:
    """Returns the default settings for a path, and settings as they are."""
    return source if isinstance(source, WarmStartSettings) else WarmStartSettings(source)
