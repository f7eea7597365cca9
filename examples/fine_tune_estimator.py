"""Fine-tunes a trained Estimator `DNNClassifier` in Keras, taking over its step and its Adam slots.

python examples/fine_tune_estimator.py tests/data/checkpoints/estimator_digits
"""

import sys

import digits
import keras

import tf_hooks


def main(checkpoint):
    hidden = [keras.layers.Dense(units, "relu", name=f"hiddenlayer_{index}") for index, units in enumerate((32, 16))]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, name="logits")])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    report = tf_hooks.warm_start(model, checkpoint, var_name_to_prev_var_name="dnn/{}".format, training_state=True)
    print(report)
    train, test = digits.load()
    evaluator = tf_hooks.InMemoryEvaluatorHook(test, every_n_iter=250)
    model.fit(*train, epochs=99, verbose=0, callbacks=[evaluator, tf_hooks.StopAtStepHook(last_step=2000)])
    return evaluator.results


if __name__ == "__main__":
    main(sys.argv[1])
