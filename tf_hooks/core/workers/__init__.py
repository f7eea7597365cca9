"""How the workers of a cluster decide together."""
