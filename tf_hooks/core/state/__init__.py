"""What a run consists of: its variables by name, and its position in the data."""
