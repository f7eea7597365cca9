"""A running job from the outside: its watchdog and its status."""
