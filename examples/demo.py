"""One pass through the main job, as the chief of a TF_CONFIG, on two replicas."""

import json
import os
import tempfile

import digits
import numpy as np

import tf_hooks


def main():
    task = {"type": "chief", "index": 0}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"chief": ["127.0.0.1:2222"]}, "task": task})
    strategy = tf_hooks.testing.get_strategy("mirrored")
    train, test = digits.load()
    print(
        f"Chief: {tf_hooks.is_chief()}. Replicas: {strategy.num_replicas_in_sync}. Stretches of 16 steps.", flush=True
    )

    def fit(title, hooks, data=train):
        print(f"\n{title}", flush=True)
        with strategy.scope():
            model = digits.build_model(steps_per_execution=16)
        model.fit(digits.batches(data), epochs=100, shuffle=False, verbose=0, callbacks=hooks)
        return model

    def job(last_step):
        saver = tf_hooks.CheckpointSaverHook("run", save_steps=200)
        logger = tf_hooks.LoggingTensorHook(["loss"], every_n_iter=150)
        everywhere = [tf_hooks.WarmStartHook("earlier"), tf_hooks.StopAtStepHook(last_step=last_step)]
        return tf_hooks.select_hooks(everywhere, [saver, logger])

    fit("1. An earlier run", [tf_hooks.CheckpointSaverHook("earlier", save_secs=600), tf_hooks.StopAtStepHook(100)])
    for title, last_step in (("2. Warm-start, log, save and stop at step 333", 333), ("3. Resume, to step 500", 500)):
        model = fit(title, job(last_step))
        accuracy = np.mean(np.argmax(model(test[0]), axis=1) == test[1])
        print(f"{tf_hooks.stop_reason(model)}. Test accuracy: {accuracy:.1%}", flush=True)

    spoiled = train[0].copy()
    spoiled[777, 5] = np.nan
    try:
        fit("4. A NaN planted in one row", [tf_hooks.NumericsGuard()], (spoiled, train[1]))
    except tf_hooks.NumericsError as error:
        print(f"Caught at step {error.report.step}: {error.report.detail}, in row {error.report.rows[0]}.")

    dump = tf_hooks.DumpingDebugHook("dumps", lambda *_: ("DebugIdentity", ".*hidden", "Relu$"), max_bytes=100_000)
    try:
        fit("5. Dumps under a limit of 100,000 bytes", [dump, tf_hooks.StopAtStepHook(9)])
    except tf_hooks.DumpLimitError:
        dumps = tf_hooks.DebugDumpDir("dumps")
        print(f"Met the limit. Steps {dumps.steps} are readable, in {dumps.bytes_used:,} bytes.")


if __name__ == "__main__":
    import warnings

    warnings.filterwarnings("ignore", ".*asks for control on every step")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
