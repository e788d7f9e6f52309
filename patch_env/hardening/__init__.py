"""Fine-tuning a classifier for PatchCleanser, and deploying it behind that defence."""
