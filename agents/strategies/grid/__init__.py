"""Agents for the grid task, which use what the training tables or a training run have taught."""
