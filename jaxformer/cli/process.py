"""Settings for a process that is ours alone. The library changes none of them."""


def configure(training: bool) -> None:
    """Prepares this process for JAX."""
