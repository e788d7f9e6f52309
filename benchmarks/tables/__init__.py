"""The tabular benchmark: build a table, score agents on one, and compare them."""
