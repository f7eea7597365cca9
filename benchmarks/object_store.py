"""Checkpoints on S3: moto's server in another process, with 50 ms added to each request."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
import uuid

import fsspec
import keras
import numpy as np

import tests  # noqa: F401  It keeps every call on this machine.
import tf_hooks
from benchmarks import measure

SERVER = """
import sys
from tests import s3_server
s3 = s3_server.started()
s3.delay_secs = 0.05
print(s3.url, s3.new_bucket(), flush=True)
for line in sys.stdin:
    print(len(s3.requests), sum("partNumber" in request.path for request in s3.requests), flush=True)
"""


@contextlib.contextmanager
def server():
    """Yields a bucket, and a function that counts the requests and the parts so far."""
    with subprocess.Popen(
        [sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        url, bucket = child.stdout.readline().split()
        os.environ.update(AWS_ENDPOINT_URL=url, FSSPEC_S3_ENDPOINT_URL=url)
        fsspec.config.set_conf_env(fsspec.config.conf)

        def count():
            print(file=child.stdin, flush=True)
            return np.array(child.stdout.readline().split(), int)

        yield bucket, count


class Timing(tf_hooks.Hook):
    """Around the save of step 8: how long training waits, when the checkpoint is durable, and the requests."""

    def __init__(self, count):
        super().__init__()
        self._count, self.noted = count, {}
        self.run_order = 39

    def _until_saved(self, session, step):
        while (session.monitor.news.get("checkpoint") or {}).get("step") != step:
            time.sleep(0.005)

    def before_run(self, run_context):
        if run_context.step == 8:
            self.waited = time.perf_counter() - self._due_at
            self._until_saved(run_context.session, 8)
            self.durable = time.perf_counter() - self._due_at
            self.noted[9] = self._count()
        elif run_context.step == 1:
            self._until_saved(run_context.session, 0)

    def after_run(self, run_context, run_values):
        if run_context.step in (2, 8):
            self.noted[run_context.step] = self._count()
        self._due_at = time.perf_counter()


def checkpoint(megabytes, rounds):
    model = keras.Sequential([keras.Input((1000,)), *(keras.layers.Dense(1000) for _ in range(megabytes // 12))])
    x = np.ones((8 * 9, 1000), "float32")
    with server() as (bucket, count), tempfile.TemporaryDirectory() as local:
        s3, timings = fsspec.filesystem("s3"), []

        def timed(root):
            model.compile(keras.optimizers.Adam(1e-6), "mse")
            folder, timing = f"{root}/{uuid.uuid4().hex}", Timing(count)
            model.fit(
                x,
                x,
                batch_size=8,
                verbose=0,
                callbacks=[timing, tf_hooks.CheckpointSaverHook(folder, save_steps=8, keep_max=1)],
            )
            fsspec.url_to_fs(folder)[0].rm(folder, recursive=True)
            timings.append(timing)
            return timing

        def plain_upload():
            started = time.perf_counter()
            s3.put_file(f"{local}/plain", f"{bucket}/plain")
            secs = time.perf_counter() - started
            s3.rm_file(f"{bucket}/plain")
            return secs

        np.random.default_rng(0).random(3 * model.count_params(), "float32").tofile(f"{local}/plain")
        durable = {
            "a plain upload": plain_upload,
            "a save, until it is durable and pruned": lambda: timed(bucket).durable,
        }
        measure.compare(f"A {megabytes} MB checkpoint on S3", durable, rounds, warm_up=False)
        on_s3, noted = [one.waited for one in timings], timings[-1].noted
        requests, parts = noted[9] - noted[8]
        print(
            f"  requests of a save: {requests - parts}, and {parts} parts; of quiet steps: {(noted[8] - noted[2])[0]}"
        )
        for name, waits in (("S3", on_s3), ("a local disk", [timed(local).waited for _ in range(rounds)])):
            print(f"  training waits for a save to {name}: {measure.spread([1000 * one for one in waits], ' ms')}")
