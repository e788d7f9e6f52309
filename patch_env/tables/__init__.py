"""Stored margins of the grid task: their format, the shipped splits, and their oracle."""
