"""From users' files to batches: readers, named data sets, tokenizers and the token cache."""

from jaxformer.data.batches import Batch, Rows
from jaxformer.data.cache import cache_dir
from jaxformer.data.corpus import Corpus, prepare
from jaxformer.data.formats import DOCUMENTS, LABELLED_TEXTS, PAIRS, DataFormat, Split
from jaxformer.data.readers.lines import read_lines
from jaxformer.data.tokenizers.tokenizer import Tokenizer

__all__ = [
    "DOCUMENTS",
    "LABELLED_TEXTS",
    "PAIRS",
    "Batch",
    "Corpus",
    "DataFormat",
    "Rows",
    "Split",
    "Tokenizer",
    "cache_dir",
    "prepare",
    "read_lines",
]
