import json

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import fit, make_model, shared_model

Guard, layers, ops = tf_hooks.NumericsGuard, keras.layers, keras.ops
MASK = np.float32([0, 0, 0, -np.inf])


class Apply(layers.Layer):
    def __init__(self, function, name="culprit", **options):
        super().__init__(name=name, **options)
        self.function = function

    def call(self, inputs):
        return self.function(inputs)

    def compute_output_shape(self, shape):
        return shape


def around(function, **options):
    """Returns layers that hand `function` zeros exactly where the features are zeros."""
    return lambda: [layers.Dense(4, use_bias=False, name="before"), Apply(function, **options), layers.Dense(1)]


def with_zero_row():
    x, y = helpers.data()
    x[2 * 6 + 4] = 0
    return x, y


def masked_attention(x):
    keep = ops.any(x != 0, axis=1, keepdims=True) & (MASK == 0)
    return tf.nn.softmax(tf.where(keep, x, -np.inf))


def in_half(x):
    return ops.exp(ops.cast(x == 0, "float16") * 12) + x


def log_model():
    return make_model(
        rich=False,
        layers=lambda: [layers.Dropout(0.3), *around(lambda x: ops.log(ops.abs(x) + ops.max(ops.abs(x), 1, True)))()],
    )


class DiagnosisTest(helpers.TestCase):
    def fault(self, model, source, **arguments):
        with self.assertRaises(tf_hooks.NumericsError) as raised:
            fit(model, [Guard(report_dir=self.dir)], source, **arguments)
        self.assertTrue(
            all(np.isfinite(variable.numpy()).all() for variable in (*model.weights, *model.optimizer.variables))
        )
        self.assertLessEqual(len(str(raised.exception).splitlines()), 14)
        return raised.exception.report

    def assert_report(self, report, *expected):
        self.assertEqual((report.step, report.phase, report.layer, report.op_type, report.rows), expected, report)
        self.assertTrue(report.reproduced and report.remedy)

    @parameterized.product(
        strategy=["default", "mirrored"], case=[(0, np.nan, [1, 4]), (0, np.nan, [5]), (1, np.inf, [3])]
    )
    def test_input(self, strategy, case):
        (part, value, rows), source = case, helpers.data()
        source[part][12 + np.array(rows), 0] = value
        report = self.fault(shared_model(strategy), source)
        self.assert_report(report, 3, "input", None, None, rows)
        self.assertIn(("features", "labels")[part], report.detail)

    def test_a_label_out_of_range_under_xla(self):
        labels = np.zeros(48, "int32")
        labels[16] = 7
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model = make_model(layers=lambda: [layers.Dense(3)], loss=loss, metrics=[], jit_compile=True)
        self.assert_report(self.fault(model, (helpers.data()[0], labels)), 3, "input", None, None, [4])

    @parameterized.named_parameters(
        ("log", around(lambda x: ops.log(ops.abs(x))), "forward", "Log"),
        ("zero_by_zero", around(lambda x: x / x), "forward", "RealDiv"),
        ("half_exp", around(in_half, dtype="mixed_float16"), "forward", "Exp"),
        ("masked_row", around(masked_attention), "forward", "Softmax"),
        ("after_a_mask", around(lambda x: tf.nn.softmax(x + MASK) + ops.log(ops.abs(x))), "forward", "Log"),
        ("sqrt", around(lambda x: ops.sqrt(x * x)), "gradient", "SqrtGrad"),
        ("norm", around(lambda x: x + ops.norm(x, axis=1, keepdims=True)), "gradient", "SqrtGrad"),
    )
    def test_ops(self, make_layers, phase, op_type):
        report = self.fault(make_model(layers=make_layers), with_zero_row())
        self.assert_report(report, 3, phase, "culprit", op_type, [4])
        self.assertIn("diagnosis_test.py", report.source)
        self.assertTrue(report.input_pills and not report.output_pill.is_finite)

    @helpers.long
    def test_rows_count_across_replicas_and_xla_is_replayed(self):
        for options in ({"strategy": "mirrored"}, {"jit_compile": True}):
            model = make_model(layers=around(lambda x: ops.log(ops.abs(x))), **options)
            self.assert_report(self.fault(model, with_zero_row()), 3, "forward", "culprit", "Log", [4])

    def test_a_nan_that_is_masked_away_is_not_blamed(self):
        x, y = with_zero_row()
        x[:, 3] = np.nan
        clean = Apply(lambda x: tf.where(tf.math.is_nan(x), 0.0, x), "clean")
        model = make_model(layers=lambda: [clean, *around(lambda x: x / x)()])
        self.assert_report(self.fault(model, (x, y)), 3, "forward", "culprit", "RealDiv", [4])

    def test_a_custom_loss(self):
        x, y = helpers.data()
        y[16] = 0
        report = self.fault(make_model(loss=lambda true, predicted: ops.log(true * true) * predicted), (x, y))
        self.assert_report(report, 3, "loss", None, "Log", [4])
        self.assertIn("ops.log(true * true)", report.source)

    def test_a_sparse_gradient(self):
        table = np.float32([[0], [1]])
        stack = [
            layers.Embedding(2, 1, embeddings_initializer=lambda *_, **__: table),
            Apply(ops.sqrt),
            layers.Flatten(),
            layers.Dense(1),
        ]
        x = np.ones((48, 4), "float32")
        x[16, 2] = 0
        self.assert_report(
            self.fault(make_model(layers=lambda: stack), (x, helpers.data()[1])),
            3,
            "gradient",
            "culprit",
            "SqrtGrad",
            [4],
        )

    @parameterized.parameters("default", "mirrored")
    def test_adams_second_moment(self, strategy):
        x, y = helpers.data()
        x[16] = 1e25
        report = self.fault(make_model(strategy, layers=lambda: [layers.Dense(1, name="out")], loss="mae"), (x, y))
        self.assert_report(report, 3, "update", "out", "Square", [])
        self.assertIn("velocity", report.detail)

    def test_batch_norm_statistics(self):
        x, y = helpers.data()
        x[16] = 1e25
        report = self.fault(
            make_model(layers=lambda: [layers.BatchNormalization(name="norm"), layers.Dense(1)]), (x, y)
        )
        self.assertEqual((report.step, report.phase, report.layer), (3, "state", "norm"))

    @helpers.long
    def test_an_empty_share(self):
        x, y = helpers.data()
        report = self.fault(make_model("mirrored", rich=True), (x[:9], y[:9]), batch_size=4)
        self.assertEqual((report.step, report.phase, report.layer), (3, "state", "norm"))
        self.assertIn("replica 1 got an empty share", report.detail)

    def test_a_learning_rate_that_is_too_high(self):
        model = make_model(
            optimizer=lambda: keras.optimizers.SGD(30.0), layers=lambda: [layers.Dense(1)], steps_per_execution=4
        )
        report = self.fault(model, helpers.data(), epochs=9)
        self.assertEqual((report.phase, report.op_type, len(report.recent_gradient_norms)), ("loss", "Square", 8))
        self.assertGreater(report.recent_losses[-1], 1e20 * report.recent_losses[0])
        self.assertIn("Lower the learning rate", report.remedy)

    def test_a_loss_scale_that_collapses(self):
        def optimizer():
            return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 16.0)

        report = self.fault(make_model(optimizer=optimizer, layers=around(lambda x: ops.sqrt(x * 0))), helpers.data())
        self.assertEqual((report.step, report.phase, report.op_type), (1, "gradient", "SqrtGrad"))
        self.assertIn("collapsed", report.detail)

    @helpers.long
    def test_a_long_recurrence(self):
        model = keras.Sequential(
            [
                keras.Input((300, 1)),
                layers.SimpleRNN(1, None, recurrent_initializer=keras.initializers.Constant(2), name="rnn"),
            ]
        )
        model.compile("sgd", "mae")
        x = np.zeros((6, 300, 1), "float32")
        x[4, 100] = 1
        self.assert_report(self.fault(model, (x, x[:, 0])), 1, "forward", "rnn", "MatMul", [4])

    def test_a_fault_that_does_not_come_back_is_not_guessed_at(self):
        report = self.fault(
            make_model(layers=around(lambda x: x if tf.executing_eagerly() else x * np.nan)), helpers.data()
        )
        self.assertEqual((report.reproduced, report.layer, report.op_type, report.rows), (False, None, None, []))
        self.assertIn("did not reproduce", str(report))

    @helpers.long
    def test_a_bundle_reproduces_the_fault_with_its_dropout_masks_in_a_fresh_process(self):
        # Only a mask that drops a whole row makes this model take log(0).
        report = self.fault(log_model(), helpers.data(), epochs=99)
        self.assertEqual((report.op_type, len(report.rows)), ("Log", 1))
        code = (
            "from tests.numerics.diagnosis_test import *\n"
            "r = Guard.replay(%r, log_model()); print(json.dumps(r.to_json()))"
        )
        self.assertEqual(
            json.loads(helpers.python("-c", code % report.bundle).stdout), {**report.to_json(), "action": None}
        )

    def test_bundles_count_against_the_budget(self):
        x, y = helpers.data()
        x[::12] = np.nan
        with self.warnings_about("not kept") as found:
            fit(shared_model(), [guard := Guard("skip", report_dir=self.dir, max_bytes=1200)], (x, y))
        self.assertBetween(tf_hooks.DebugDumpDir(self.dir).bytes_used, 600, 1199)
        self.assertEqual((len(list(self.dir.glob("*/report.json"))), bool(found)), (4, True))
        self.assertRaisesRegex(ValueError, "only a report", Guard.replay, guard.reports[-1].bundle, shared_model())

    def test_a_feature_in_a_dict_is_named(self):
        features = {name: keras.Input((1,), name=name) for name in ("age", "pulse")}
        model = keras.Model(features, layers.Dense(1)(layers.Concatenate()(list(features.values()))))
        model.compile("sgd", "mse")
        x, y = helpers.data(1)
        x[3, 1] = y[5] = np.inf
        report = self.fault(model, ({"age": x[:, :1], "pulse": x[:, 1:2]}, y))
        self.assertEqual((report.inputs, report.rows), (["features['pulse']", "labels"], [3, 5]))
        self.assertIn("pulse", str(report))

    def test_format_version_3(self):
        (bundle,) = (helpers.DATA / "formats/faults_v3").glob("fault-*")
        model = make_model(seed=1)
        model.layers[0].trainable = False
        model.compile("adam", "mse")
        report = Guard.replay(bundle, model)
        self.assertEqual((report.phase, report.rows, report.source_rows), ("input", [4], [10]))

    def test_format_version_2(self):
        (bundle,) = (helpers.DATA / "formats/faults_v2").glob("fault-*")
        report = Guard.replay(bundle, make_model())
        self.assertEqual((report.phase, report.rows, report.inputs), ("spike", [4], ["labels"]))

    def test_format_version_1(self):
        (bundle,) = (helpers.DATA / "formats/faults_v1").glob("fault-*")
        self.assert_report(Guard.replay(bundle, make_model()), 3, "input", None, None, [4])
        self.assertRaisesRegex(ValueError, "another model", Guard.replay, bundle, make_model(rich=True))


if __name__ == "__main__":
    absltest.main()
