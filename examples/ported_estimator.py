"""A classic Estimator job in Keras: train and evaluate, with early stopping and a best export.

python examples/ported_estimator.py runs/ported
"""

import sys

import digits

import tf_hooks


def run(model_dir, model, extra_hooks=()):
    train, test = digits.load()
    config = tf_hooks.RunConfig(model_dir, save_checkpoints_steps=50)
    early = tf_hooks.stop_if_no_decrease_hook(config, "loss", 100, run_every_steps=25, min_delta=0.02)
    train_spec = tf_hooks.TrainSpec(
        lambda: digits.batches(train), max_steps=2000, hooks=[early, *extra_hooks], shuffle=False
    )
    eval_spec = tf_hooks.EvalSpec(test, steps=None, exporters=[tf_hooks.BestExporter(exports_to_keep=2)])
    return tf_hooks.train_and_evaluate(model, config, train_spec, eval_spec)


if __name__ == "__main__":
    classifier = digits.build_model(steps_per_execution=32)
    metrics, (best,) = run(sys.argv[1], classifier)
    print(f"{tf_hooks.stop_reason(classifier)}\nAccuracy: {metrics['accuracy']:.1%}. Best export: {best}")
