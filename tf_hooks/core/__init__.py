"""Hook, and the step runner with its parts."""
