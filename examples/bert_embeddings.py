"""Takes bert-base-cased's word embeddings into a Keras `Embedding` over bert-base-uncased's vocabulary.

It downloads about 440 MB from huggingface.co.
"""

import pathlib

import keras
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import tf_hooks

SOURCE = "bert.embeddings.word_embeddings.weight"


def main():
    weights = hf_hub_download("google-bert/bert-base-cased", "model.safetensors")
    old_vocab, new_vocab = (
        hf_hub_download(f"google-bert/bert-base-{case}", "vocab.txt") for case in ("cased", "uncased")
    )
    old_tokens, new_tokens = (pathlib.Path(path).read_bytes().split(b"\n")[:-1] for path in (old_vocab, new_vocab))
    strategy = tf_hooks.testing.get_strategy("mirrored")
    with strategy.scope():
        words = keras.layers.Embedding(len(new_tokens), 768, name="words")
        words.build(None)
    info = tf_hooks.VocabInfo(
        new_vocab, len(new_tokens), 0, old_vocab, backup_initializer=keras.initializers.RandomNormal(0, 0.02)
    )
    report = tf_hooks.warm_start(words, weights, None, {"words/embeddings": info}, {"words/embeddings": SOURCE})
    print(*str(report).splitlines()[:2], sep="\n")

    # Check against the safetensors library's own reading.
    with safe_open(weights, "numpy") as file:
        old_rows = dict(zip(old_tokens, file.get_tensor(SOURCE), strict=True))
    shared = [index for index, token in enumerate(new_tokens) if token in old_rows]
    for copy in strategy.experimental_local_results(words.embeddings.value):
        np.testing.assert_array_equal(copy.numpy()[shared], [old_rows[new_tokens[index]] for index in shared])
    print(f"All {len(shared):,} shared tokens have their exact rows on both replicas.")


if __name__ == "__main__":
    main()
