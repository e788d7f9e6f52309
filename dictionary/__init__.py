"""Builders of texture dictionaries."""
