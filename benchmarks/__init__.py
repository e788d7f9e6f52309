"""Runs over task lists, and the measurements behind the documentation."""
