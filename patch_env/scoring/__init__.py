"""Scorers, from patched images to logits, and the backends that they use."""
