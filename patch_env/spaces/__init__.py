"""Patch spaces, which decode integers into patches, and the dictionaries of textures."""
