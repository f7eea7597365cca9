"""The parts of training on parameter servers that need no cluster."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from tests import helpers
from tf_hooks.checkpoints import checkpoint_format
from tf_hooks.checkpoints.bundle_reader import DamageError, open_bundle
from tf_hooks.core.api import pieces
from tf_hooks.core.tf_internals import additive_writes, subgraphs
from tf_hooks.core.tf_internals.part_initializers import InitialRows

TABLE = np.random.default_rng(0).random((1001, 6), "float32")
RANGES = [range(0, 400), range(400, 800), range(800, 1001)]


class StoredRowsTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(pieces, "_LEAST_BYTES", 1000))
        self.prefix = str(self.dir / "model.ckpt")

    def read(self):
        with open_bundle(self.prefix) as reader:
            return reader.read_in_pieces("table")

    @parameterized.parameters(np.asarray, pieces.of)
    def test_a_table_is_read_in_small_pieces_however_it_was_written(self, kind):
        checkpoint_format.write(self.prefix, {"table": kind(TABLE), "other": 1})
        np.testing.assert_equal(tf.train.load_variable(self.prefix, "table"), TABLE)
        np.testing.assert_equal(np.asarray(self.read()), TABLE)
        self.assertLessEqual(max(rows.nbytes for _, rows in self.read().pieces()), 1000)

    @parameterized.parameters(0, 12345, -1)
    def test_a_flipped_bit_or_a_short_file_is_damage(self, place):
        checkpoint_format.write(self.prefix, {"table": TABLE})
        path = self.dir / f"model.ckpt{checkpoint_format.DATA}"
        content = bytearray(path.read_bytes())
        content[place] ^= 4
        path.write_bytes(content)
        self.assertRaisesRegex(DamageError, "checksum of table", self.read)
        path.write_bytes(content[:place])
        self.assertRaisesRegex(DamageError, "cut short", self.read)
        path.unlink()
        self.assertRaisesRegex(DamageError, "a data file is missing", self.read)

    def test_a_table_that_is_cut_by_columns_is_read_whole(self):
        slices = ["1001 6 -:0,2", "1001 6 -:2,4"]
        tf.raw_ops.SaveV2(
            prefix=self.prefix,
            tensor_names=["table"] * 2,
            shape_and_slices=slices,
            tensors=[TABLE[:, :2], TABLE[:, 2:]],
        )
        np.testing.assert_equal(self.read(), TABLE)


class InitialRowsTest(helpers.TestCase):
    def in_parts(self, make):
        initial = InitialRows(make, tf.float32)
        return np.concatenate([initial.of(rows)() for rows in RANGES])

    @parameterized.parameters("uniform", "random_normal", "truncated_normal", "glorot_uniform", "he_normal", "ones")
    def test_the_parts_have_the_values_of_the_whole_which_is_never_made(self, name):
        initializer = keras.initializers.get(name)
        with mock.patch.object(InitialRows, "whole", side_effect=AssertionError):
            np.testing.assert_equal(self.in_parts(lambda: initializer(TABLE.shape)), initializer(TABLE.shape).numpy())

    def test_a_seeded_op_gives_each_part_other_values(self):
        table = self.in_parts(lambda: tf.random.uniform(TABLE.shape, seed=1))
        self.assertLen(np.unique(table, axis=0), len(TABLE))

    def test_any_other_initializer_is_cut_up(self):
        orthogonal = keras.initializers.Orthogonal(seed=1)
        for make in (lambda: TABLE, lambda: orthogonal(TABLE.shape), lambda: tf.ones(TABLE.shape) * TABLE[:, :1]):
            np.testing.assert_allclose(self.in_parts(make), make(), atol=1e-6)


class AdditiveWritesTest(helpers.TestCase):
    def test_only_a_sum_with_the_present_value_becomes_one_op(self):
        total, other = tf.Variable([1.0, 2.0]), tf.Variable([0.0, 0.0])

        def after_a_reset(x):
            old = total.read_value()
            total.assign(x)
            total.assign(old + x)

        for write, expected in [
            (lambda x: total.assign(total + x), ["AssignAddVariableOp"]),
            (lambda x: total.assign(x + total), ["AssignAddVariableOp"]),
            (lambda x: total.assign(total - x), ["AssignSubVariableOp"]),
            (lambda x: total.assign(x - total), ["AssignVariableOp"]),
            (lambda x: total.assign(other + x), ["AssignVariableOp"]),
            (lambda x: total.assign(total + x[0]), ["AssignVariableOp"]),
            (after_a_reset, ["AssignVariableOp"] * 2),
        ]:
            function = tf.function(write, autograph=False).get_concrete_function(tf.TensorSpec([2]))
            nodes = subgraphs.Nodes(function)
            additive_writes.rewrite(function, nodes)
            self.assertEqual([node.op for node in nodes.by_name.values() if node.op.startswith("Assign")], expected)


if __name__ == "__main__":
    absltest.main()
