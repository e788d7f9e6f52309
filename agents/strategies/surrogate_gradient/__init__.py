"""`surrogate_gradient`: a pixel attack along the gradients of other models."""
