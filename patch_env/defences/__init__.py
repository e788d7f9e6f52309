"""Defences: image filters, wrappers around a scorer, and hardened models."""
