"""A running job from the outside: its status and its watchdog."""
