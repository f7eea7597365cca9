"""One step on the local replicas, and what can be fetched from it."""
