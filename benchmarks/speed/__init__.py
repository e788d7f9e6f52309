"""Measures how fast a victim is scored, compared with other runtimes."""
