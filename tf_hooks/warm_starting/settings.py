"""`WarmStartSettings`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from tf_hooks.common import checks
from tf_hooks.core.api.values import is_variable
from tf_hooks.warm_starting.vocabularies import VocabInfo


@dataclasses.dataclass(frozen=True)
class WarmStartSettings:
    """The arguments of `warm_start` for one source, checked.

    ```python
    tf_hooks.WarmStartSettings("runs/old", vars_to_warm_start=["hidden/"], on_mismatch="skip")
    ```
    """

    ckpt_to_initialize_from: Any
    vars_to_warm_start: Any = ".*"
    var_name_to_vocab_info: Mapping[Any, VocabInfo] | None = None
    var_name_to_prev_var_name: Mapping[Any, str] | Callable[[str], str | None] | None = None
    _: dataclasses.KW_ONLY
    transform: Callable[[Any, Any], Any] | None = None
    on_missing: str = "raise"
    on_mismatch: str = "raise"
    training_state: bool = False
    dry_run: bool = False

    def __post_init__(self) -> None:
        checks.path("ckpt_to_initialize_from", self.ckpt_to_initialize_from)
        for item in self.selectors:
            try:
                is_variable(item) or re.compile(item)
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

    @property
    def selectors(self) -> list[Any]:
        """`vars_to_warm_start` as a list."""
        given = self.vars_to_warm_start
        return [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]


def as_settings(source: Any) -> WarmStartSettings:
    return source if isinstance(source, WarmStartSettings) else WarmStartSettings(source)
