"""The learned texture strategy, and the two priors that ship with it."""
