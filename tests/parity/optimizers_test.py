"""Each of Keras' optimizers, and each option that they share."""

import inspect

import keras
from absl.testing import absltest
from keras import optimizers

from tests.parity import harness
from tests.parity.harness import Case

PLAIN = "Adadelta Adafactor Adagrad Adam AdamW Adamax Ftrl Lamb Lion Muon Nadam RMSprop SGD ScheduleFreeAdamW"
EXCUSED = {"Optimizer": "It is the base of the others."}
SCHEDULES = {
    "CosineDecay": (0.05, 9),
    "CosineDecayRestarts": (0.05, 4),
    "ExponentialDecay": (0.05, 3, 0.5),
    "InverseTimeDecay": (0.05, 3, 0.5),
    "PiecewiseConstantDecay": ([9], [0.05, 0.01]),
    "PolynomialDecay": (0.05, 9),
}
OPTIONS = {
    "weight_decay": 0.1,
    "clipnorm": 0.1,
    "clipvalue": 0.1,
    "global_clipnorm": 0.1,
    "use_ema": True,
    "ema_momentum": 0.5,
    "ema_overwrite_frequency": 5,
    "loss_scale_factor": 8.0,
    "gradient_accumulation_steps": 2,
}


def with_optimizer(make, **facts):
    def model():
        model = harness.compiled(optimizer=make())
        if type(model.optimizer).__name__ == "ScheduleFreeAdamW":
            build_before_the_first_step(model)
        return model

    return Case(model, **facts)


def build_before_the_first_step(model):
    """Left to a bare fit's first trace, this optimizer pulls every weight to zero."""
    fit = model.fit

    def build_and_fit(*arguments, callbacks, **options):
        if not any(hasattr(callback, "before_run") for callback in callbacks):
            with model.distribute_strategy.scope():
                model.optimizer.build(model.trainable_weights)
        return fit(*arguments, callbacks=callbacks, **options)

    vars(model)["fit"] = build_and_fit


def with_option(name):
    more = {"use_ema": True} if name.startswith("ema_") else {}
    reason = "Keras fails in merge_call." if name == "gradient_accumulation_steps" else ""
    return with_optimizer(lambda: optimizers.Adam(0.01, **{name: OPTIONS[name]}, **more), not_on_two_replicas=reason)


def with_schedule(name):
    return with_optimizer(lambda: optimizers.SGD(getattr(optimizers.schedules, name)(*SCHEDULES[name]), momentum=0.5))


def several():
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.Adam(0.01), {".*out/.*": optimizers.Lion()}))


CASES = {
    **{
        name: with_optimizer(lambda name=name: getattr(optimizers, name)(learning_rate=0.02))
        for name in PLAIN.split()
        if hasattr(optimizers, name)
    },
    "LossScaleOptimizer": with_optimizer(lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.01), 8.0, 5)),
    **{name: with_option(name) for name in OPTIONS},
    **{name: with_schedule(name) for name in SCHEDULES},
}
if hasattr(optimizers, "MultiOptimizer"):
    CASES["MultiOptimizer"] = with_optimizer(several)


class OptimizersTest(harness.ParityTest):
    def test_none_is_left_out(self):
        self.assert_all_are_known(harness.public(optimizers, keras.Optimizer), CASES, EXCUSED)
        base = optimizers.schedules.LearningRateSchedule
        self.assert_all_are_known(harness.public(optimizers.schedules, base) - {base.__name__}, CASES, ())
        shared = set(inspect.signature(optimizers.Adam).parameters) & set(inspect.signature(optimizers.SGD).parameters)
        self.assert_all_are_known(shared - {"learning_rate", "name", "kwargs"}, CASES, ())

    @harness.each_of(CASES, "ScheduleFreeAdamW" if "ScheduleFreeAdamW" in CASES else "Lion")
    def test(self, case):
        self.check(case)


if __name__ == "__main__":
    absltest.main()
