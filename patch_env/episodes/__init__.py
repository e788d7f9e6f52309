"""Batched state machines, on which every kind of env is a shell."""
