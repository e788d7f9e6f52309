"""Attacks that read the classifier's gradients or inner scores, and choose their own position."""
