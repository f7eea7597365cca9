"""`WarmStartHook`."""

from __future__ import annotations

import weakref

from tf_hooks.common import checks, log
from tf_hooks.core.api import cadence
from tf_hooks.core.api.hook_base import RunContext, RunDescription
from tf_hooks.core.api.session import Session
from tf_hooks.frontends.hook import Hook
from tf_hooks.warm_starting import warm_start_settings
from tf_hooks.warm_starting.loader import load
from tf_hooks.warm_starting.sources.source_digests import digest_of
from tf_hooks.warm_starting.warm_start_report import WarmStartReport


class WarmStartHook(Hook):
    """Warm-starts the model from paths or `WarmStartSettings`, in order, unless a checkpoint has resumed it.

    It acts once per model, so a second `fit` goes on from the first.

    ```python
    build_model().save("old.keras")
    model.fit(x, y, callbacks=[tf_hooks.WarmStartHook("old.keras"), tf_hooks.CheckpointSaverHook("runs/a", 600)])
    ```

    Args:
        settings_or_paths: One or more sources, of which the later win.

    Attributes:
        report: The `WarmStartReport`, once the hook has acted; until then None.

    Raises:
        ValueError: If there is no source, or one is not a path.
        WarmStartError: When the run starts, if any chosen variable cannot be loaded.
    """

    # After the saver, whose checkpoint wins.
    run_order = 50
    training_only = True

    def __init__(self, *settings_or_paths: checks.PathLike | warm_start_settings.WarmStartSettings) -> None:
        super().__init__()
        if not settings_or_paths:
            raise ValueError("WarmStartHook needs at least one path or WarmStartSettings. Received none.")
        self._settings = [warm_start_settings.as_settings(source) for source in settings_or_paths]
        self.report: WarmStartReport | None = None

    def describe_run(self, description: RunDescription) -> None:
        description.sources += map(digest_of, self._settings)

    def initialize_state(self, session: Session) -> None:
        self._known: list[str] | None = None
        done = session.progress.memo.setdefault("warm_started_by", weakref.WeakSet())
        if session.progress.resumed or (self in done and session.global_step > 0):
            return
        done.add(self)
        # That finds the lookup layers in the input, whose tokens may have changed.
        session.progress.include({})
        if not session.progress.has_all_variables:
            self._known = list(session.state.weights)
        if session.progress.has_all_variables or self._known:
            self._load(session)

    @cadence.can_wait
    def next_step(self, step: int) -> int | None:
        # A loop that is given its batches one by one may make more weights from the first of them.
        return None if self._known is None else step + 1

    def before_run(self, run_context: RunContext) -> None:
        known, self._known = self._known, None
        if known != list(run_context.session.state.weights):
            self._load(run_context.session)

    def _load(self, session: Session) -> None:
        self.report = load(session.state, self._settings)
        if any(one.dry_run for one in self._settings):
            log.info(f"A warm start would do this:\n{self.report}")
            return
        if self.report.step is not None:
            session.progress.set_step(self.report.step)
        left = f", leaving {len(self.report.skipped)} as initialised" if self.report.skipped else ""
        sources = ", ".join(dict.fromkeys(self.report.sources.values())) or "nowhere"
        log.info(f"Warm-started {len(self.report.loaded)} variables from {sources}{left}.")
