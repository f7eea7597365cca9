"""`CheckpointSaverListener`."""

from __future__ import annotations

from collections.abc import Iterable

from tf_hooks.core.api.session import Session

_METHODS = ("begin", "before_save", "after_save", "end")


class CheckpointSaverListener:
    """Is told of each save by a `CheckpointSaverHook`, on the chief. Override the methods that you need.

    ```python
    class StopAfterSave(tf_hooks.CheckpointSaverListener):
        def after_save(self, session, global_step_value):
            return global_step_value >= 2


    model.fit(x, y, callbacks=[tf_hooks.CheckpointSaverHook("runs/a", save_steps=2, listeners=[StopAfterSave()])])
    ```
    """

    def begin(self) -> None:
        """Called when the hook begins."""

    def before_save(self, session: Session, global_step_value: int) -> None:
        """Called before each snapshot.

        Args:
            session: The run.
            global_step_value: The step that the checkpoint is of.
        """

    def after_save(self, session: Session, global_step_value: int) -> bool | None:
        """Called once the checkpoint is durable.

        Args:
            session: The run.
            global_step_value: The step that the checkpoint is of.

        Returns:
            True to stop training. The save that a run starts with cannot stop it.
        """
        return None

    def end(self, session: Session, global_step_value: int) -> None:
        """Called after the last save.

        Args:
            session: The run.
            global_step_value: The step that the checkpoint is of.
        """


def checked_listeners(given: Iterable[CheckpointSaverListener] | None) -> list[CheckpointSaverListener]:
    """Any object with the four methods will do."""
    if given is None:
        return []
    if isinstance(given, Iterable):
        listeners = list(given)
        if all(hasattr(listener, name) for listener in listeners for name in _METHODS):
            return listeners
    raise TypeError(f"listeners must be a list of CheckpointSaverListener. Received: listeners={given!r}.")
