"""Notes between the chief and a worker or parameter server, which lie in that task's memory.

A task has one address, on which only TensorFlow listens. So the chief reads and writes them with ops on that task.
"""

from __future__ import annotations

import tensorflow as tf

#: A task's own note holds the number of a signal that it has received, or 0. The chief's holds the task's exit status.
FROM_THE_TASK, FROM_THE_CHIEF = "ram://tf_hooks/notes/task", "ram://tf_hooks/notes/chief"


def write(path: str, number: int) -> None:
    """A file in memory keeps what it had, so only a 0 can be followed by another number."""
    with tf.io.gfile.GFile(path, "w") as file:
        file.write(str(number))


def read(path: str) -> int | None:
    """Returns None until the note has been written."""
    if not tf.io.gfile.exists(path):
        return None
    with tf.io.gfile.GFile(path) as file:
        text = file.read()
    return int(text) if text else None


class Line:
    """A session of the chief's on one task. Its ops never wait for those of training.

    Each method raises `tf.errors.OpError` if the task is gone, has been started again, or has not answered in time.
    """

    def __init__(self, job: str, index: int, address: str, timeout_secs: float) -> None:
        device = f"/job:{job}/task:{index}"
        with tf.Graph().as_default(), tf.device(device):
            # With a constant path, TensorFlow would read the file only once.
            self._given = tf.compat.v1.placeholder(tf.string, [])
            self._read, self._write = tf.io.read_file(self._given), tf.io.write_file(FROM_THE_CHIEF, self._given)
            config = tf.compat.v1.ConfigProto(device_filters=[device], operation_timeout_in_ms=int(1000 * timeout_secs))
            self._session = tf.compat.v1.Session(f"grpc://{address.removeprefix('grpc://')}", config=config)

    def signal_received(self) -> int:
        return int(self._session.run(self._read, {self._given: FROM_THE_TASK}) or 0)

    def tell_to_exit(self, status: int) -> None:
        self._session.run(self._write, {self._given: str(status)})
