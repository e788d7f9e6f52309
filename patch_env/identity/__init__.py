"""What identifies an experiment, and the one check that a directory holds the same one."""
