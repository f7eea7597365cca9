"""Steps that are plain functions, and their data: what loops and `eval_fn` share."""
