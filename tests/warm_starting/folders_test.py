"""What a path stands for, to `warm_start` and to `latest_step`."""

import json
import shutil
import struct
import zipfile

import numpy as np
import safetensors.numpy
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tf_hooks import WarmStartError
from tf_hooks.cli.main import main

v1 = tf.compat.v1


def value_in(path):
    variable = tf.Variable([0.0])
    tf_hooks.warm_start({"w": variable}, path)
    return float(variable[0])


def save_with_tf1(folder, steps, **options):
    """Saves a `w` that equals the step."""
    folder.mkdir(exist_ok=True)
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
        with tf.device("/cpu:1"):
            v1.get_variable("other", initializer=[0.0])
        w = v1.get_variable("w", initializer=[0.0])
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver(**options)
        for step in steps:
            session.run(w.assign([step]))
            saver.save(session, str(folder / "model.ckpt"), step, write_meta_graph=False)


class FoldersTest(helpers.TestCase):
    def assert_means(self, folder, step):
        self.assertEqual((value_in(folder), tf_hooks.latest_step(folder)), (step, step))

    @parameterized.product(write_version=[1, 2], sharded=[False, True])
    def test_the_state_files_checkpoint_or_else_the_newest(self, write_version, sharded):
        save_with_tf1(self.dir, [9, 100, 20], write_version=write_version, sharded=sharded)
        self.assert_means(self.dir, 20)
        self.assertEqual(value_in(tf.train.latest_checkpoint(str(self.dir))), 20)
        self.assertEqual(value_in(self.dir / "model.ckpt-9"), 9)
        (self.dir / "checkpoint").unlink()
        self.assert_means(self.dir, 100)

    def test_ours_count_as_later_than_another_programs_and_an_edited_state_file_is_obeyed(self):
        save_with_tf1(self.dir, [100])
        saver = tf_hooks.CheckpointSaverHook(self.dir, save_steps=4, resume=False)
        helpers.fit(helpers.shared_model(), [saver])
        self.assertEqual(tf_hooks.latest_step(self.dir), 8)
        (self.dir / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-4"')
        self.assertEqual(tf_hooks.latest_step(self.dir), 4)

    def test_a_checkpoint_with_a_shard_missing_is_passed_over_with_a_warning(self):
        save_with_tf1(self.dir, [1, 2], write_version=1, sharded=True)
        (self.dir / "model.ckpt-2-00001-of-00002").unlink()
        with self.assertWarnsRegex(UserWarning, "00001-of-00002 is missing"):
            self.assert_means(self.dir, 1)

    def test_a_state_file_that_names_another_folder(self):
        save_with_tf1(self.dir / "real", [7])
        shutil.copytree(self.dir / "real", self.dir / "copy")
        (self.dir / "alone").mkdir()
        shutil.copy(self.dir / "real/checkpoint", self.dir / "alone")
        self.assert_means(self.dir / "alone", 7)
        report = tf_hooks.warm_start({"w": tf.Variable([0.0])}, self.dir / "copy")
        self.assertEqual(report.sources, {"w": str(self.dir / "copy/model.ckpt-7")})
        shutil.rmtree(self.dir / "real")
        self.assertRaisesRegex(WarmStartError, "names .*real/model.ckpt-7", value_in, self.dir / "alone")

    def test_a_state_file_does_not_lead_to_another_file_system(self):
        tf.raw_ops.SaveV2(prefix="ram://elsewhere/m", tensor_names=["w"], shape_and_slices=[""], tensors=[[3.0]])
        (self.dir / "checkpoint").write_text('model_checkpoint_path: "ram://elsewhere/m"')
        self.assertRaisesRegex(WarmStartError, "Give the checkpoint's own path", value_in, self.dir)
        self.assertEqual(value_in("ram://elsewhere/m.index"), 3)

    def test_the_newest_whole_export(self):
        for step in (9, 10):
            module = tf.Module()
            module.w = tf.Variable([float(step)], name="w")
            tf.saved_model.save(module, str(self.dir / str(step)))
            (self.dir / f"{step}/tf_hooks_export.json").write_text(json.dumps({"step": step}))
        (self.dir / "11/variables").mkdir(parents=True)
        self.assert_means(self.dir, 10)

    def test_the_folders_of_a_hugging_face_trainer(self):
        for step in (500, 1000):
            folder = self.dir / f"checkpoint-{step}"
            folder.mkdir()
            safetensors.numpy.save_file({"w": np.float32([step])}, folder / "model.safetensors")
            (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
            with zipfile.ZipFile(folder / "optimizer.pt", "w") as archive:
                archive.writestr("optimizer/data.pkl", b"")
        self.assert_means(self.dir / "checkpoint-500", 500)
        self.assert_means(self.dir, 1000)

    def test_only_a_tensor_that_is_needed_can_fail(self):
        entries = {"w": ("F32", [1], [0, 4]), "scale": ("F4", [2], [4, 5])}
        fields = ("dtype", "shape", "data_offsets")
        header = json.dumps({name: dict(zip(fields, entry, strict=True)) for name, entry in entries.items()}).encode()
        path = self.dir / "m.safetensors"
        path.write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<fb", 3, 0))
        self.assertEqual((value_in(path), main(["inspect", "--health", str(path)])), (3, 0))
        with self.assertRaisesRegex(WarmStartError, "dtype F4"):
            tf_hooks.warm_start({"scale": tf.Variable([0.0, 0.0])}, path)

    def test_weights_that_have_yet_to_be_downloaded(self):
        self.assertRaisesRegex(WarmStartError, r"snapshot_download\('a/b'\)", value_in, "hf://a/b/model.safetensors")
        (self.dir / "m.h5").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
        for path in (self.dir, self.dir / "m.h5"):
            self.assertRaisesRegex(WarmStartError, "git lfs pull", value_in, path)


if __name__ == "__main__":
    absltest.main()
