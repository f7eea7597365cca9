"""Notices a run that is stuck, signalled or cut off from its workers, and ends it with a save."""
