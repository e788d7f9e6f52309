"""The measurements behind docs/results.md, other than `patch_env.benchmarks.speed scoring`."""
