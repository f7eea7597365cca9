"""Each of Keras' callbacks, and callbacks of the user's that steer the run."""

from unittest import mock

import keras
from absl.testing import absltest
from keras import callbacks

from tests import helpers
from tests.parity import harness
from tests.parity.harness import Case

EXCUSED = {"OrbaxCheckpoint": "It needs Orbax."}


def validated(x, y):
    return {"x": harness.batched(x, y), "validation_data": harness.batched(*harness.rows()).take(2), "epochs": 3}


def with_callback(make, model=harness.compiled, data=harness.dataset, **facts):
    return Case(model, data, lambda folder: [make(folder)], **facts)


def averaged():
    return harness.compiled(optimizer=keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5))


def frozen():
    model = harness.network()
    model.get_layer("hidden").trainable = False
    return harness.compiled(model)


class Unfreezing(callbacks.Callback):
    """Compiles the model anew in one call of one of its methods."""

    def __init__(self, method, number):
        super().__init__()
        setattr(self, method, lambda given, logs=None: given == number and self.unfreeze())

    def unfreeze(self):
        if not self.model.get_layer("hidden").trainable:
            self.model.get_layer("hidden").trainable = True
            with self.model.distribute_strategy.scope():
                harness.compiled(self.model, keras.optimizers.RMSprop(0.02))
            self.model.make_train_function(force=True)


class WarmingUp(callbacks.Callback):
    batches = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.batches += 1
        self.model.optimizer.learning_rate = 0.001 * self.batches

    def get_state(self):
        return self.batches

    def set_state(self, state):
        self.batches = state


class EndingEpochsEarly(callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = batch == 4

    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = False


def unfreezing(method, number):
    reason = "Keras fails on the variables that the new step makes."
    return with_callback(lambda _: Unfreezing(method, number), frozen, not_on_two_replicas=reason)


def in_threes():
    return harness.compiled(steps_per_execution=3)


#: Those that leave the weights alone share a case.
ONLOOKERS = {
    "BackupAndRestore": lambda folder: callbacks.BackupAndRestore(folder / "backup", save_freq=5),
    "CSVLogger": lambda folder: callbacks.CSVLogger(folder / "log.csv"),
    "History": lambda _: callbacks.History(),
    "LambdaCallback": lambda _: callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(added=1.0)),
    "ModelCheckpoint": lambda folder: callbacks.ModelCheckpoint(folder / "{epoch}.keras", save_freq=5),
    "ProgbarLogger": lambda _: callbacks.ProgbarLogger(),
    "RemoteMonitor": lambda _: callbacks.RemoteMonitor("http://127.0.0.1:9"),
    "TensorBoard": lambda folder: callbacks.TensorBoard(folder / "board", 1, write_graph=False, update_freq=2),
    "TerminateOnNaN": lambda _: callbacks.TerminateOnNaN(),
}
STEERSMEN = {
    "EarlyStopping": lambda _: callbacks.EarlyStopping(min_delta=9.0, patience=2, restore_best_weights=True),
    "LearningRateScheduler": lambda _: callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
    "ReduceLROnPlateau": lambda _: callbacks.ReduceLROnPlateau(patience=1, min_delta=9.0),
}


def together(makers, folder):
    return [make(folder) for make in makers.values()]


CASES = {
    "onlookers": Case(data=validated, callbacks=lambda folder: together(ONLOOKERS, folder)),
    "CallbackList": with_callback(lambda folder: callbacks.CallbackList(together(STEERSMEN, folder)), data=validated),
    "Callback": with_callback(lambda _: WarmingUp(), keeps_order=False),
    "SwapEMAWeights": with_callback(lambda _: callbacks.SwapEMAWeights(swap_on_epoch=True), averaged),
    "SwapEMAWeights_to_validate": with_callback(lambda _: callbacks.SwapEMAWeights(), averaged, validated),
    "recompiles_as_an_epoch_begins": unfreezing("on_epoch_begin", 1),
    "recompiles_as_an_epoch_ends": unfreezing("on_epoch_end", 0),
    "recompiles_before_a_batch": unfreezing("on_train_batch_begin", 1),
    "ends_epochs_early": with_callback(lambda _: EndingEpochsEarly(), keeps_order=False),
    "counts_groups_of_batches": with_callback(
        lambda _: WarmingUp(), in_threes, keeps_order=False, not_on_two_replicas="Keras fails on steps_per_execution."
    ),
}


class CallbacksTest(harness.ParityTest):
    def test_none_is_left_out(self):
        self.assert_all_are_known(
            harness.public(callbacks, callbacks.Callback), {*CASES, *ONLOOKERS, *STEERSMEN}, EXCUSED
        )

    @helpers.long
    def test_a_recompile_on_two_replicas_equals_one_on_one(self):
        case = CASES["recompiles_as_an_epoch_ends"]
        on_two = self.fit(case, "two", harness.observers(self.dir), model=self.make(case, "mirrored"))
        self.assert_same_weights(on_two.model, self.fit(case, "one").model, atol=1e-5)

    @harness.each_of(CASES, "counts_groups_of_batches")
    def test(self, case):
        # RemoteMonitor's server.
        with mock.patch("requests.post"):
            self.check(case)


if __name__ == "__main__":
    absltest.main()
