"""The hardware that a run uses: the device mesh, several hosts, and settings for CPUs."""
