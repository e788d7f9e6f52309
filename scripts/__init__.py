"""Maintainers' scripts, which the wheel omits. Run one as `python -m scripts.NAME`."""
