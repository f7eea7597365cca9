import keras
import numpy as np
from absl.testing import absltest, parameterized
from peak_loss import PeakLoss

from tf_hooks import testing


class PeakLossTest(testing.HookConformance, parameterized.TestCase):
    def make_hook(self, directory):
        return PeakLoss(every_n_steps=3)

    @parameterized.named_parameters(testing.combinations())
    def test_it_sees_the_whole_batch(self, strategy):
        with testing.get_strategy(strategy).scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
            model.compile(keras.optimizers.SGD(0.0), "mae")
        hook = PeakLoss()
        model.fit(np.ones((4, 1)), np.float32([1, 1, 2, 6]), batch_size=2, shuffle=False, verbose=0, callbacks=[hook])
        self.assertEqual(hook.peak, 4)


if __name__ == "__main__":
    absltest.main()
