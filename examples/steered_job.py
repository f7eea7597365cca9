"""Trains through a corrupt shard, a broken image and a wrong label. Then it goes back, branches and averages.

python examples/steered_job.py runs/steered
"""

import argparse
import pathlib

import keras
import numpy as np
import tensorflow as tf

import tf_hooks

SHARDS, PER_SHARD, SIDE, CLASSES = 4, 200, 8, 4
FEATURES = {"png": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}


def pictures(count, seed):
    """Noise, with one quarter a little brighter. That quarter is the class."""
    random = np.random.default_rng(seed)
    labels, images = random.integers(CLASSES, size=count), random.normal(100, 40, (count, 2, 4, 2, 4))
    images[np.arange(count), labels // 2, :, labels % 2, :] += 22
    return images.clip(0, 255).astype("uint8").reshape(count, SIDE, SIDE, 1), labels


def write_shards(folder):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"train-{shard}.tfrecord" for shard in range(SHARDS)]
    for shard, path in enumerate(paths):
        images, labels = pictures(PER_SHARD, seed=shard)
        pngs = [tf.io.encode_png(image).numpy() for image in images]
        if shard == 0:
            pngs[70] = pngs[70][:40]
        if shard == 3:
            labels[90] = 9
        with tf.io.TFRecordWriter(str(path)) as writer:
            for png, label in zip(pngs, labels, strict=True):
                example = tf.train.Example()
                example.features.feature["png"].bytes_list.value.append(png)
                example.features.feature["label"].int64_list.value.append(label)
                writer.write(example.SerializeToString())
    content = bytearray(paths[1].read_bytes())
    content[len(content) * 3 // 4] ^= 0xFF
    paths[1].write_bytes(content)
    return list(map(str, paths))


def parse(record):
    example = tf.io.parse_single_example(record, FEATURES)
    image = tf.io.decode_png(example["png"], channels=1)
    return tf.ensure_shape(image, (SIDE, SIDE, 1)), example["label"]


def build_model(rate):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Rescaling(1 / 40, -2.5), keras.layers.Flatten(), keras.layers.Dense(64, "relu")]
    model = keras.Sequential([keras.Input((SIDE, SIDE, 1)), *layers, keras.layers.Dense(CLASSES, "softmax")])
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def train(folder, shards, held_out, *, rate, epochs, start_from=None):
    """Returns the guard's reports."""
    guard = tf_hooks.NumericsGuard("skip", report_dir=folder)
    saver = tf_hooks.CheckpointSaverHook(folder, save_steps=25, keep_max=3, keep_best=1, start_from=start_from)
    hooks = [*tf_hooks.standard_hooks(tf_hooks.RunConfig(folder, save_summary_steps=5)), guard, saver]
    data = tf.data.TFRecordDataset(shards).map(parse).batch(16)
    build_model(rate).fit(data, epochs=epochs, validation_data=held_out, shuffle=False, verbose=0, callbacks=hooks)
    return guard.reports


def main(folder):
    shards, held_out = write_shards(folder / "data"), pictures(1000, seed=100)
    first, branch = folder / "first", folder / "branch"

    reports = train(first, shards, held_out, rate=3e-3, epochs=10)
    with_results = [one for one in tf_hooks.list_checkpoints(first) if "val_loss" in one.metrics]
    best, last = min(with_results, key=lambda one: one.metrics["val_loss"]), with_results[-1]

    # The later epochs have overfitted. Go back, and train for one epoch from the best.
    best_epochs = round(10 * best.step / last.step)
    train(first, shards, held_out, rate=3e-3, epochs=best_epochs + 1, start_from=best.step)
    train(branch, shards, held_out, rate=1e-4, epochs=best_epochs + 2, start_from=best.path)

    mean = tf_hooks.average_checkpoints(tf_hooks.list_checkpoints(branch)[-3:], folder / "mean.safetensors")
    tf_hooks.warm_start(model := build_model(rate=0.0), mean)
    averaged, _ = model.evaluate(*held_out, verbose=0)

    for report in reports[:3]:
        print(report)
    print(f"Held-out loss: {last.metrics['val_loss']:.3f} at the last step, {last.step};")
    print(f"{best.metrics['val_loss']:.3f} at the best, {best.step}; {averaged:.3f} for the mean of the branch.")
    print(f"Now try: tf-hooks checkpoints {branch}; tf-hooks report {first} -o report.html")
    return reports[:3], best, last, averaged


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, help="a new folder")
    main(parser.parse_args().folder)
