"""The classifiers under attack: loading, preprocessing, probing and reading their output."""
