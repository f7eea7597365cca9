"""What a run is, saving it, and taking it up again."""
