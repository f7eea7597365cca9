"""Exporters: servable copies of the model, written after evaluations."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tf_hooks.common import checks, log
from tf_hooks.core.api.activity import Doing
from tf_hooks.core.api.state import RunState
from tf_hooks.evaluation import eval_results
from tf_hooks.evaluation.export_folder import ExportFolder
from tf_hooks.frontends import keras_kinds
from tf_hooks.storage import files, urls

Metrics = Mapping[str, Any]


class Exporter:
    """The base of the exporters. It writes `<export folder>/<name>/<number>`, whole or not at all.

    Args:
        name: That of its folder.
        signatures: A `tf.function` with an `input_signature`, a dict of those by name, or a function from the model to
            either. By default the model's own `export` chooses.
        assets_extra: Files to copy into each export: a dict from their names there to their paths.
        exports_to_keep: How many of the latest exports stay. None keeps all.
        as_text: Whether to write the SavedModel's graph as text.
        format: "saved_model", or "keras" for a folder with `model.keras` in it.

    Raises:
        ValueError: If `name` cannot be a folder's, an asset is missing, or "keras" comes with `signatures` or
            `as_text`.
        TypeError: If a signature has no `input_signature`.
    """

    def __init__(
        self,
        name: str,
        *,
        signatures: Any = None,
        assets_extra: Mapping[str, checks.PathLike] | None = None,
        exports_to_keep: int | None = 5,
        as_text: bool = False,
        format: str = "saved_model",
    ) -> None:
        self.name = checks.folder_name("name", name)
        self._format = checks.one_of("format", format, ("saved_model", "keras"))
        self._as_text = as_text
        self._keep = checks.optional_integer("exports_to_keep", exports_to_keep)
        if (signatures is not None or as_text) and format == "keras":
            raise ValueError("signatures and as_text are for SavedModels. Leave them out, or use format='saved_model'.")
        self._signatures = signatures if _makes_signatures(signatures) else _checked_signatures(signatures)
        self._assets = {target: urls.checked("assets_extra", path) for target, path in (assets_extra or {}).items()}
        for target, path in self._assets.items():
            for part in target.split("/"):
                checks.folder_name("assets_extra", part)
            if not files.exists(path):
                raise ValueError(f"assets_extra names {path!r}, and there is no such file.")

    def _wants(self, metrics: Metrics, latest: Metrics | None, final: bool) -> bool:
        return True

    def export(self, state: RunState, export_dir: str, step: int, metrics: Metrics, *, final: bool) -> str | None:
        """Exports the model, if this result calls for it.

        Args:
            state: The run's variables.
            export_dir: The folder that holds each exporter's own.
            step: The global step.
            metrics: The results of the evaluation.
            final: Whether it was the run's last.

        Returns:
            The new folder, or None.

        Raises:
            OSError: If the store keeps failing. The earlier exports stay.
            FormatVersionError: If a later release wrote one of them.
        """
        export_dir = urls.checked("export_dir", export_dir)
        with Doing("save", f"an export to {export_dir}"):
            return self._export(state, ExportFolder(files.join(export_dir, self.name)), step, metrics, final)

    def _export(self, state: RunState, folder: ExportFolder, step: int, metrics: Metrics, final: bool) -> str | None:
        folder.clear_leftovers()
        earlier = folder.records()
        data = eval_results.data_of(metrics)
        comparable = [number for number, one in earlier.items() if not data or one.get("data", "") in (data, "")]
        newest = earlier[max(comparable)] if comparable else None
        scalars = {name: value for name, value in metrics.items() if isinstance(value, float)}
        repeated = newest is not None and json.dumps([newest["step"], newest["metrics"]]) == json.dumps([step, scalars])
        latest = newest and {**newest["metrics"], "global_step": newest["step"]}
        if repeated or not self._wants({**metrics, "global_step": step}, latest, final):
            return None
        path = folder.add(functools.partial(self._write, state), step, scalars, data)
        if self._keep is not None:
            for old in sorted(earlier, reverse=True)[self._keep - 1 :]:
                folder.delete(old)
        log.info(f"step {step}: exported {path}.")
        return path

    def check(self, model: object) -> None:
        if keras_kinds.is_model(model):
            return
        if model is None or self._format == "keras" or not self._signatures:
            raise ValueError(
                f"The exporter {self.name!r} needs a state with one Keras model in it; or with one tf.Module, and "
                "then signatures and format='saved_model'."
            )

    def _write(self, state: RunState, folder: str) -> None:
        with state.localized(averaged=True, detached=state.is_distributed), log.root_handlers_kept():
            self._write_model(state.model, folder)
        if self._as_text:
            binary = files.join(folder, "saved_model.pb")
            text = text_format.MessageToString(SavedModel.FromString(files.read(binary)))
            files.write(binary + "txt", text.encode())
            os.remove(binary)
        for target, source in self._assets.items():
            copy = files.join(folder, "assets.extra", target)
            files.make_folder(os.path.dirname(copy))
            files.download(source, copy)

    def _write_model(self, model: keras.Model | tf.Module, folder: str) -> None:
        if self._format == "keras":
            model.save(os.path.join(folder, "model.keras"))
            return
        given: Any = self._signatures
        signatures = _checked_signatures(given(model)) if _makes_signatures(given) else given
        if not keras_kinds.is_model(model):
            tf.saved_model.save(model, folder, signatures)
            return
        with _not_printing(keras_kinds.package_of(model)):
            if not signatures:
                model.export(folder)
                return
            archive = keras_kinds.package_of(model).export.ExportArchive()
            archive.track(model)
            for name, function in signatures.items():
                # Traced afresh, since an earlier trace holds the training variables and not the exported ones.
                fresh = getattr(function, "python_function", function)
                specs = getattr(function, "input_signature", None) or function.structured_input_signature[0]
                archive.add_endpoint(name, fresh, input_signature=list(specs))
            archive.write_out(folder)


@contextlib.contextmanager
def _not_printing(package: Any) -> Iterator[None]:
    """Keras lists every endpoint on stdout. Each thread has its own switch for that."""
    was_printing = package.utils.is_interactive_logging_enabled()
    package.utils.disable_interactive_logging()
    try:
        yield
    finally:
        if was_printing:
            package.utils.enable_interactive_logging()


def _makes_signatures(given: Any) -> bool:
    return callable(given) and not isinstance(given, tf.types.experimental.Callable)


def _checked_signatures(given: Any) -> dict[str, Any]:
    if given is None:
        return {}
    signatures = dict(given) if isinstance(given, Mapping) else {"serving_default": given}
    for name, function in signatures.items():
        if getattr(function, "input_signature", None) is None and not hasattr(function, "structured_input_signature"):
            raise TypeError(
                f"signatures[{name!r}] must be a tf.function with an input_signature. Received: {function!r}."
            )
    return signatures


class LatestExporter(Exporter):
    """Exports after every evaluation.

    ```python
    exporter = tf_hooks.LatestExporter("latest", exports_to_keep=1, format="keras")
    model.fit(x, y, callbacks=[tf_hooks.InMemoryEvaluatorHook((x, y), output_dir="runs/a", exporters=[exporter])])
    ```

    Args:
        name: That of its folder.
        signatures: A `tf.function` with an `input_signature`, a dict of those by name, or a function from the model to
            either. By default the model's own `export` chooses.
        assets_extra: Files to copy into each export: a dict from their names there to their paths.
        exports_to_keep: How many of the latest exports stay. None keeps all.
        as_text: Whether to write the SavedModel's graph as text.
        format: "saved_model", or "keras" for a folder with `model.keras` in it.

    Raises:
        ValueError: If `name` cannot be a folder's, an asset is missing, or "keras" comes with `signatures` or
            `as_text`.
        TypeError: If a signature has no `input_signature`.
    """


class FinalExporter(Exporter):
    """Exports once, after the last evaluation. It deletes nothing.

    ```python
    tf_hooks.EvalSpec((x, y), exporters=[tf_hooks.FinalExporter("final")])
    ```

    Args:
        name: That of its folder.
        signatures: A `tf.function` with an `input_signature`, a dict of those by name, or a function from the model to
            either. By default the model's own `export` chooses.
        assets_extra: Files to copy into each export: a dict from their names there to their paths.
        as_text: Whether to write the SavedModel's graph as text.
        format: "saved_model", or "keras" for a folder with `model.keras` in it.

    Raises:
        ValueError: If `name` cannot be a folder's, an asset is missing, or "keras" comes with `signatures` or
            `as_text`.
        TypeError: If a signature has no `input_signature`.
    """

    def __init__(
        self,
        name: str,
        *,
        signatures: Any = None,
        assets_extra: Mapping[str, checks.PathLike] | None = None,
        as_text: bool = False,
        format: str = "saved_model",
    ) -> None:
        super().__init__(
            name, signatures=signatures, assets_extra=assets_extra, exports_to_keep=None, as_text=as_text, format=format
        )

    def _wants(self, metrics: Metrics, latest: Metrics | None, final: bool) -> bool:
        return final


class _Consulted(dict[str, Any]):
    """Results that note whether a comparison looked at a value that is not finite."""

    saw_bad_value = False

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise ValueError(
                f"compare_fn asks for the metric {name!r}. The evaluation gave {', '.join(map(repr, self))}."
            )
        value = super().__getitem__(name)
        self.saw_bad_value |= isinstance(value, float) and not math.isfinite(value)
        return value


class BestExporter(Exporter):
    """Exports after each evaluation that is the best so far.

    It reads the best result from its own exports, so that outlives a restart. A NaN is never the best. Results on other
    evaluation data are not compared, so the first on new data is exported.

    ```python
    tf_hooks.BestExporter(compare_fn=lambda best, current: current["accuracy"] > best["accuracy"])
    ```

    Args:
        name: That of its folder.
        signatures: A `tf.function` with an `input_signature`, a dict of those by name, or a function from the model to
            either. By default the model's own `export` chooses.
        assets_extra: Files to copy into each export: a dict from their names there to their paths.
        compare_fn: Takes the best and the current results, both with `global_step` in them, and returns whether the
            current ones are better. By default a lower loss is. Arguments named `best_eval_result` and
            `current_eval_result` are passed by name.
        exports_to_keep: How many of the latest exports stay. None keeps all.
        as_text: Whether to write the SavedModel's graph as text.
        format: "saved_model", or "keras" for a folder with `model.keras` in it.

    Raises:
        ValueError: If `name` cannot be a folder's, an asset is missing, or "keras" comes with `signatures` or
            `as_text`.
        TypeError: If a signature has no `input_signature`.
    """

    def __init__(
        self,
        name: str = "best_exporter",
        *,
        signatures: Any = None,
        assets_extra: Mapping[str, checks.PathLike] | None = None,
        compare_fn: Callable[[Metrics, Metrics], bool] | None = None,
        exports_to_keep: int | None = 5,
        as_text: bool = False,
        format: str = "saved_model",
    ) -> None:
        super().__init__(
            name,
            signatures=signatures,
            assets_extra=assets_extra,
            exports_to_keep=exports_to_keep,
            as_text=as_text,
            format=format,
        )
        self._is_better = checks.function(
            "compare_fn", compare_fn or (lambda best, current: current["loss"] < best["loss"])
        )

    def _wants(self, metrics: Metrics, latest: Metrics | None, final: bool) -> bool:
        current = _Consulted(metrics)
        best = _Consulted(latest or metrics)
        if {"best_eval_result", "current_eval_result"} <= _parameters_of(self._is_better):
            better = self._is_better(best_eval_result=best, current_eval_result=current)
        else:
            better = self._is_better(best, current)
        return not current.saw_bad_value and (latest is None or bool(better))


def _parameters_of(function: Callable[..., object]) -> set[str]:
    return set(inspect.signature(function).parameters)
