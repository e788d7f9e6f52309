"""Runs over task lists: their folders, sweeps, workers and replays."""
