"""Incremental scoring: recompute only the activations that a patch can change."""
