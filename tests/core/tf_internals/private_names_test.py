"""A library that lacks a private name of which we make use is refused, and no such name is missing from the tables."""

import ast
import re
from unittest import mock

import keras
import tensorflow as tf
from absl.testing import absltest

import tf_hooks
from tests import helpers
from tf_hooks.core.tf_internals import patches, private_names
from tf_hooks.frontends.keras.flavors.shared import private_names as of_keras

FOLDERS = ("core/tf_internals", "frontends/keras/flavors")
#: Python's, ours, parts of names, and attributes of a graph's nodes and functions.
OF_NO_LIBRARY = {
    *("_getframe", "_replace", "_behind_any_proxy", "_tf_hooks", "_kind"),
    *("_self_", "_step", "_batch_begin", "_batch_end", "_gated", "_class", "_input_shapes", "_output_shapes"),
}


def private_names_in(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


class PrivateNamesTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        for check in (private_names.check_tensorflow, of_keras.check_keras):
            check.cache_clear()
            self.addCleanup(check.cache_clear)

    def test_the_tables_have_each_name_that_the_source_uses(self):
        tables = private_names.TENSORFLOW, of_keras.KERAS, of_keras.TF_KERAS, {"": private_names.OPTIONAL}
        listed = {name for table in tables for names in table.values() for name in names.split()}
        paths = [path for folder in FOLDERS for path in (helpers.ROOT / "tf_hooks" / folder).rglob("*.py")]
        used = {name for path in paths for name in private_names_in(path) if re.fullmatch(r"_[A-Za-z]\w*", name)}
        self.assertGreater(len(used), 100)
        self.assertEqual(used - listed - OF_NO_LIBRARY, set())

    def test_a_name_that_is_gone_is_an_error_before_the_first_step(self):
        model = helpers.shared_model()
        with (
            mock.patch.dict(of_keras.KERAS, {"keras:Model": "_initial_epoch _renamed", "keras:Gone": "_other"}),
            self.assertRaisesRegex(RuntimeError, "needs keras:Model._renamed, keras:Gone._other, which Keras"),
        ):
            helpers.fit(model, [tf_hooks.Hook()])
        self.assertEqual(tf_hooks.global_step(model), 0)

    def test_a_patch_of_a_name_that_is_gone_is_an_error(self):
        with self.assertRaisesRegex(RuntimeError, "Dense._gone"), patches.patched(keras.layers.Dense(1), "_gone", 1):
            pass

    def test_a_keras_with_wrong_metrics_is_refused(self):
        with mock.patch.object(keras, "__version__", "3.9.2"):
            self.assertRaisesRegex(RuntimeError, "which Keras 3.9.2 does not have", of_keras.check_keras)

    def test_a_newer_tensorflow_is_named_once(self):
        with mock.patch.object(tf, "__version__", "2.99.0"), self.logs_about("2.99.0 is newer") as lines:
            for _ in range(2):
                helpers.fit(helpers.shared_model(), [tf_hooks.Hook()])
        self.assertLen(lines, 1)


if __name__ == "__main__":
    absltest.main()
