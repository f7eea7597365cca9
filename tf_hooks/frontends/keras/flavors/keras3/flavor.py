"""Keras 3, as the front end sees it."""

import keras

from tf_hooks.frontends.keras.flavors.keras3 import calls, data, file_layout, gradient_interceptor, models, optimizers
from tf_hooks.frontends.keras.flavors.protocol import Flavor
from tf_hooks.frontends.keras.flavors.shared import support_checks


def _replace_csv_rows(logger: keras.callbacks.Callback, text: bytes) -> None:
    logger.csv_file.truncate(0)
    logger.csv_file.buffer.write(text)
    logger.csv_file.flush()


KERAS_3 = Flavor(
    models=models,
    optimizers=optimizers,
    check_version=support_checks.check_backend,
    call=calls.Call,
    fit_call=calls.FitCall,
    intercepting=gradient_interceptor.intercepting,
    local_input=data.local_input,
    keys_in_keras_files=file_layout.keys_in_keras_files,
    replace_csv_rows=_replace_csv_rows,
    build_from_spec=models.build_symbolically,
    weighs_shares=True,
    lists_idf_weights=True,
    has_attribute_paths=True,
    settings_prefix="",
)
