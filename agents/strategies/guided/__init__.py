"""Bayesian optimisation of textures, and the pixel strategy that starts from it."""
