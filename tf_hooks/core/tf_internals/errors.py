"""Adds to the message of an error, and keeps its type."""

from __future__ import annotations

import tensorflow as tf


def add_sentence(error: BaseException, sentence: str) -> None:
    """`add_note` would leave it out of `str(error)`, which is all that many scripts print."""
    if isinstance(error, tf.errors.OpError):
        error._message += f"\n{sentence}."
        return
    arguments = list(error.args)
    texts = [place for place, argument in enumerate(arguments) if isinstance(argument, str)]
    if texts:
        arguments[texts[-1]] = f"{arguments[texts[-1]].rstrip('.')}. {sentence}".lstrip(". ")
    error.args = tuple(arguments) if texts else (*arguments, sentence)
