"""The work of the commands other than `run` and `doctor`."""
