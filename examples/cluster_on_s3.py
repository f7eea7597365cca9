"""A chief, a worker and an evaluator that share nothing but a bucket. Kill them at any time, and start them again.

pip install ".[s3]"
tf-hooks launch --workers 2 --evaluator -- python examples/cluster_on_s3.py s3://my-bucket/digits
tf-hooks status s3://my-bucket/digits
python examples/cluster_on_s3.py s3://my-bucket/digits --serve
"""

import argparse
import tempfile

import digits
import fsspec
import tensorflow as tf

import tf_hooks


def train(model_dir):
    config = tf_hooks.RunConfig(model_dir, save_checkpoints_steps=50, save_summary_steps=10)
    with tf_hooks.make_strategy(config).scope():
        model = digits.build_model(steps_per_execution=10)
    training, held_out = digits.load()
    tf_hooks.train_and_evaluate(
        model,
        config,
        tf_hooks.TrainSpec(digits.batches(training), max_steps=300),
        tf_hooks.EvalSpec(held_out, exporters=[tf_hooks.BestExporter("best")], start_delay_secs=0, throttle_secs=0),
    )


def serve(model_dir):
    """TensorFlow cannot read s3://, so this fetches the export with the highest number."""
    store, folder = fsspec.url_to_fs(f"{model_dir}/export/best")
    best = max(store.glob(f"{folder}/*/tf_hooks_export.json")).rpartition("/")[0]
    with tempfile.TemporaryDirectory() as scratch:
        store.get(best, f"{scratch}/best", recursive=True)
        served = tf.saved_model.load(f"{scratch}/best")
    x, y = digits.load()[1]
    print(f"{best} has an accuracy of {(served.serve(x).numpy().argmax(1) == y).mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model_dir")
    parser.add_argument("--serve", action="store_true")
    arguments = parser.parse_args()
    (serve if arguments.serve else train)(arguments.model_dir)
