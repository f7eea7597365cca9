import numpy as np
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tf_hooks import testing


def with_nan():
    x, y = helpers.data()
    x[5 * 6 + 4, 0] = np.nan
    return x, y


class NanTensorHookTest(helpers.TestCase):
    @parameterized.named_parameters(testing.combinations(steps_per_execution=[1, 4]))
    def test_raises_on_the_step_without_a_warning(self, strategy, steps_per_execution):
        model = helpers.shared_model(strategy, steps_per_execution)
        with (
            self.warnings_about("steps_per_execution") as found,
            self.assertRaisesRegex(tf_hooks.NanLossDuringTrainingError, "step 6"),
        ):
            helpers.fit(model, [tf_hooks.NanTensorHook()], with_nan())
        self.assertEqual((tf_hooks.global_step(model), found), (6, []))

    @parameterized.parameters("hidden", "out/kernel", "mae")
    def test_stops_on_any_fetch(self, fetch):
        model, hook = helpers.shared_model("default", 4), tf_hooks.NanTensorHook(fetch, fail_on_nan_loss=False)
        helpers.fit(model, [hook], with_nan())
        self.assertEqual((tf_hooks.stop_reason(model).hook, tf_hooks.stop_reason(model).step), (hook, 6))


if __name__ == "__main__":
    absltest.main()
