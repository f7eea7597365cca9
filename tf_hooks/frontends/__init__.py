"""Who calls the loop, and what each tells it about its framework."""
