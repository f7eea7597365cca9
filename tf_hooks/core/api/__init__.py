"""What a hook sees."""
