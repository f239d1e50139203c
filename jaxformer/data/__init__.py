"""From users' files to batches: readers, named data sets, tokenizers and the token cache."""

from jaxformer.data.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
