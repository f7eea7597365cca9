"""The numeric checks inside the graph, and the undo of a bad step."""
