"""A hook of the user's own."""

import tf_hooks


class PeakLoss(tf_hooks.Hook):
    """Remembers the highest loss that it has seen, also across restarts."""

    peak = 0.0

    def before_run(self, run_context):
        return tf_hooks.SessionRunArgs("loss")

    def after_run(self, run_context, run_values):
        self.peak = max(self.peak, float(run_values.results))

    def get_state(self):
        return {"peak": self.peak}

    def set_state(self, state):
        self.peak = state["peak"]
