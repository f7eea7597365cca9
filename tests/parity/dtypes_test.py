"""Each dtype policy and quantization mode, and LoRA."""

import keras
from absl.testing import absltest
from keras import layers
from keras.src.dtype_policies import dtype_policy

from tests import helpers
from tests.parity import harness
from tests.parity.harness import Case

POLICIES = ["float16", "bfloat16", "float64", "mixed_float16", "mixed_bfloat16"]
EXCUSED = {
    "gptq": "Its calibration needs a language model and a tokenizer, and its layers do not train.",
    "awq": "Its calibration needs a language model and a tokenizer, and its layers do not train.",
}
#: The policy classes, and the case in which a layer has each.
CLASSES = {
    "DTypePolicy": "mixed_float16",
    "FloatDTypePolicy": "float64",
    "DTypePolicyMap": "map",
    "QuantizedDTypePolicy": "int8",
    "QuantizedFloat8DTypePolicy": "float8",
    "Int4DTypePolicy": "int4",
    "GPTQDTypePolicy": "gptq",
    "AWQDTypePolicy": "awq",
}


def modes():
    if hasattr(dtype_policy, "QUANTIZATION_MODES"):
        return list(dtype_policy.QUANTIZATION_MODES)
    from keras.src.quantizers import strategy_registry

    return list(strategy_registry.registered_modes())


def with_policy(policy):
    def model():
        optimizer = keras.optimizers.SGD(0.05, momentum=0.5)
        if policy == "mixed_float16":
            # It starts too high, so that the first updates are refused.
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 2.0**17, dynamic_growth_steps=4)
        stack = [layers.Dense(8, "tanh", dtype=policy), layers.Dense(1, dtype=policy)]
        return harness.compiled(keras.Sequential([keras.Input((4,)), *stack]), optimizer)

    reason = "Keras looks for an overflow on the first replica alone." if policy == "mixed_float16" else ""
    return Case(model, not_on_two_replicas=reason)


def with_a_map():
    policies = keras.dtype_policies.DTypePolicyMap()
    policies["inner"] = keras.DTypePolicy("mixed_bfloat16")
    return harness.compiled(harness.network(layers.Dense(8, dtype=policies, name="inner")))


def changed(mode=None, lora=False):
    def model():
        inner = layers.Dense(8, name="inner")
        model = harness.network(inner)
        if mode is not None:
            inner.quantize(mode)
        if lora:
            inner.enable_lora(2)
        return harness.compiled(model)

    return Case(model, is_about_replicas=mode == "float8")


CASES = {
    **{policy: with_policy(policy) for policy in POLICIES},
    "map": Case(with_a_map),
    **{mode: changed(mode) for mode in ("int8", "int4", "float8", "ternary") if mode in modes()},
}


class DtypesTest(harness.ParityTest):
    def test_none_is_left_out(self):
        self.assert_all_are_known(modes(), CASES, EXCUSED)
        self.assert_all_are_known(harness.public(keras.dtype_policies, keras.DTypePolicy), CLASSES, ())

    @harness.each_of(CASES, "int8")
    @helpers.long
    def test(self, case):
        self.check(case)

    @harness.each_of({"alone": changed(lora=True), "int8": changed("int8", lora=True)}, "alone")
    @helpers.long
    def test_lora(self, case):
        self.merging_error = 0.05
        self.check(case)


if __name__ == "__main__":
    absltest.main()
