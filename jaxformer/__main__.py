"""`python -m jaxformer` is the `jaxformer` command."""

from jaxformer.cli import main

main()
