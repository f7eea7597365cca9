"""Health pills and the alerts that they raise."""
