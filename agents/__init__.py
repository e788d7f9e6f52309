"""Strategies, and the loop that runs them against a victim."""
