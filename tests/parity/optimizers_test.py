"""Each of Keras' optimizers, and each option that they share."""

import inspect

import keras
from absl.testing import absltest
from keras import optimizers

from tests.parity import harness
from tests.parity.harness import Case

EXCUSED = {"Optimizer": "It is the base of the others."}
SCHEDULES = {
    "CosineDecay": (0.05, 9),
    "CosineDecayRestarts": (0.05, 4),
    "ExponentialDecay": (0.05, 3, 0.5),
    "InverseTimeDecay": (0.05, 3, 0.5),
    "PiecewiseConstantDecay": ([9], [0.05, 0.01]),
    "PolynomialDecay": (0.05, 9),
}
#: The schedules and the options that all optimizers share are spread over them.
ARGUMENTS = {
    "Adadelta": {"schedule": "CosineDecay"},
    "Adafactor": {"schedule": "CosineDecayRestarts"},
    "Adagrad": {"schedule": "ExponentialDecay", "clipvalue": 0.1},
    "Adam": {"gradient_accumulation_steps": 2},
    "AdamW": {"weight_decay": 0.1, "global_clipnorm": 0.1},
    "Adamax": {"schedule": "InverseTimeDecay"},
    "Ftrl": {"schedule": "PiecewiseConstantDecay"},
    "Lamb": {"schedule": "PolynomialDecay"},
    "Lion": {"clipnorm": 0.1},
    "Muon": {},
    "Nadam": {"loss_scale_factor": 8.0},
    "RMSprop": {"use_ema": True, "ema_momentum": 0.5},
    "SGD": {"use_ema": True, "ema_overwrite_frequency": 5},
    "ScheduleFreeAdamW": {},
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


def with_arguments(name, schedule=None, **options):
    def make():
        rate = 0.02 if schedule is None else getattr(optimizers.schedules, schedule)(*SCHEDULES[schedule])
        return getattr(optimizers, name)(learning_rate=rate, **options)

    reason = "Keras fails in merge_call." if "gradient_accumulation_steps" in options else ""
    return with_optimizer(make, not_on_two_replicas=reason)


def several():
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.Adam(0.01), {".*out/.*": optimizers.Lion()}))


CASES = {name: with_arguments(name, **ARGUMENTS[name]) for name in ARGUMENTS if hasattr(optimizers, name)}
CASES["LossScaleOptimizer"] = with_optimizer(lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.01), 8.0, 5))
if hasattr(optimizers, "MultiOptimizer"):
    CASES["MultiOptimizer"] = with_optimizer(several)


class OptimizersTest(harness.ParityTest):
    def test_none_is_left_out(self):
        self.assert_all_are_known(harness.public(optimizers, keras.Optimizer), CASES, EXCUSED)
        used = [arguments for name, arguments in ARGUMENTS.items() if name in CASES]
        schedules = [arguments.get("schedule") for arguments in used]
        base = optimizers.schedules.LearningRateSchedule
        self.assert_all_are_known(harness.public(optimizers.schedules, base) - {base.__name__}, schedules, ())
        shared = set(inspect.signature(optimizers.Adam).parameters) & set(inspect.signature(optimizers.SGD).parameters)
        self.assert_all_are_known(shared - {"learning_rate", "name", "kwargs"}, set().union(*used), ())

    @harness.each_of(CASES, "SGD", "Lion", "ScheduleFreeAdamW")
    def test(self, case):
        self.check(case)


if __name__ == "__main__":
    absltest.main()
