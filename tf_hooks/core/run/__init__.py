"""One run: hooks, deadlines, stops and resumes."""
