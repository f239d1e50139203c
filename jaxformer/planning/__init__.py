"""What is known before a run starts: its memory, its kernel, and its fit on a TPU slice."""
