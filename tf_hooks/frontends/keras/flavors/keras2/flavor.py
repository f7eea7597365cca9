"""tf_keras, as the front end sees it."""

import keras
import tensorflow as tf

from tf_hooks.frontends.keras.flavors.keras2 import calls, data, file_layout, gradient_interceptor, models, optimizers
from tf_hooks.frontends.keras.flavors.protocol import Flavor
from tf_hooks.frontends.keras.flavors.shared import private_names
from tf_hooks.storage import files


def _replace_csv_rows(logger: keras.callbacks.Callback, text: bytes) -> None:
    logger.csv_file.close()
    files.write(logger.filename, text)
    logger.csv_file = tf.io.gfile.GFile(logger.filename, "a")


TF_KERAS = Flavor(
    models=models,
    optimizers=optimizers,
    check_version=private_names.check_tf_keras,
    call=calls.Call,
    fit_call=calls.FitCall,
    intercepting=gradient_interceptor.intercepting,
    local_input=data.local_input,
    keys_in_keras_files=file_layout.keys_in_keras_files,
    replace_csv_rows=_replace_csv_rows,
    build_from_spec=None,
    weighs_shares=False,
    lists_idf_weights=False,
    has_attribute_paths=False,
    settings_prefix="tf_keras ",
)
