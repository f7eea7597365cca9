"""The private names of Keras 3 and of tf_keras that we use, by the class or module that has them."""

from __future__ import annotations

import functools

import keras

from tf_hooks.core.tf_internals import patches, private_names

#: Before this, metrics on several replicas are wrong.
_OLDEST = (3, 10)

KERAS = {
    "keras:Function": "_nodes_by_depth",
    "keras:Layer": "_flatten_layers _layers _non_trainable_variables _seed_generators _trainable _trainable_variables",
    "keras:Model": (
        "_compile_loss _distribute_strategy _eval_epoch_iterator _get_metrics_result_or_logs _initial_epoch "
        "_maybe_symbolic_build _should_eval _symbolic_build"
    ),
    "keras:Operation": "_inbound_nodes _outbound_nodes",
    "keras:Sequential": "_functional",
    "keras:Variable": "_direct_assign _value",
    "keras.callbacks:Callback.on_train_batch_end": "_is_default",
    "keras.callbacks:CallbackList": "_async_predict _async_test _async_train",
    "keras.callbacks:SwapEMAWeights": "_ema_weights_in_model",
    "keras.layers:TextVectorization": "_lookup_layer",
    "keras.optimizers:Optimizer": (
        "_all_reduce_sum_gradients _backend_apply_gradients _clip_gradients _distribution_strategy _iterations "
        "_learning_rate _model_variables_moving_average _trainable_variables _variables"
    ),
    "keras.src.backend.tensorflow.trainer:TFEpochIterator": (
        "_distribute_strategy _get_iterator _interrupted_warning _num_batches catch_stop_iteration data_adapter"
    ),
    "keras.src.trainers.compile_utils:CompileLoss": "_user_loss_weights",
    "keras.src.trainers.data_adapters.generator_data_adapter:GeneratorDataAdapter": "_first_batches",
    "keras.src.trainers.data_adapters.py_dataset_adapter:PyDatasetAdapter": (
        "_finite_generator _output_signature _standardize_batch enqueuer"
    ),
    "keras.utils:Progbar": "_prev_total_width _seen_so_far",
}
TF_KERAS = {
    "tf_keras:Model": (
        "_distribution_strategy _eval_data_handler _is_compiled _maybe_load_initial_counters_from_ckpt "
        "_predict_counter _should_eval _steps_per_execution _train_counter _validate_and_get_metrics_result"
    ),
    "tf_keras.callbacks:CallbackList": "_call_batch_hook_helper _progbar",
    "tf_keras.layers:Layer": "_autographed_call _flatten_layers _non_trainable_weights _trainable_weights",
    "tf_keras.layers:Dropout": "_random_generator",
    "tf_keras.optimizers:Nadam": "_u_product",
    "tf_keras.optimizers:Optimizer": "_built _current_learning_rate _index_dict _learning_rate _var_key _variables",
    "tf_keras.optimizers.legacy:Nadam": "_m_cache",
    "tf_keras.optimizers.legacy:Optimizer": (
        "_aggregate_gradients _create_all_weights _create_hypers _decayed_lr _hyper _slots"
    ),
    "tf_keras.src.backend:RandomGenerator": "_generator",
    "tf_keras.src.engine.compile_utils:LossesContainer": "_total_loss_mean _user_loss_weights",
    "tf_keras.src.engine.data_adapter:DataHandler": (
        "_adapter _dataset _inferred_steps _model _steps_per_epoch catch_stop_iteration"
    ),
    "tf_keras.src.engine.data_adapter:KerasSequenceAdapter": "_keras_sequence _shuffle_sequence _standardize_batch",
    "tf_keras.src.engine.functional:Functional": "_nodes_by_depth",
    "tf_keras.src.engine.training:_TestFunction": "_function",
    "tf_keras.src.mixed_precision.autocast_variable:AutoCastVariable": "_variable",
    "tf_keras.src.mixed_precision.loss_scale_optimizer:LossScaleOptimizerV3": "_loss_scale",
    "tf_keras.src.optimizers.adafactor:Adafactor": "_c _r",
    "tf_keras.utils:Progbar": "_seen_so_far _total_width",
}


@functools.cache
def check_keras() -> None:
    installed = f"Keras {keras.__version__}"
    if private_names.version_of(keras.__version__) < _OLDEST:
        raise patches.unsupported("right metrics on several replicas", installed)
    private_names.require(KERAS, installed)


@functools.cache
def check_tf_keras() -> None:
    """Is called only for an object of tf_keras, so the user has imported that."""
    private_names.require(TF_KERAS, "this tf_keras")
