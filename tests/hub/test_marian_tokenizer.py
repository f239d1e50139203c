"""Marian's tokenizer against transformers', on SentencePiece models trained here."""

import io
import json

import numpy as np
import pytest

from jaxformer import InputError, Tokenizer

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore:Recommended")]

WORDS = {
    "source": "the a dog runs over green fields while children play in fine weather, It's 12.",
    "target": "der ein Hund läuft über grüne Felder während Kinder bei schönem Wetter spielen.",
}
TEXTS = [
    "the dog runs over fields.",
    "  It's   fine\tweather \n",
    "ﬁne ｄｏｇ １２",
    "der Hund spielen",
    "a 猫 runs, 猫猫 play",
    "grüne fields",
    ">>deu<< the children play",
    "",
]


def write(folder, **options):
    import sentencepiece

    rng, pieces = np.random.default_rng(0), ["</s>", "<unk>", ">>deu<<"]
    for side, words in WORDS.items():
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(" ".join(rng.choice(words.split(), 6)) for _ in range(200)),
            model_writer=model,
            vocab_size=45,
            hard_vocab_limit=False,
            minloglevel=2,
            **options,
        )
        (folder / f"{side}.spm").write_bytes(model.getvalue())
        spm = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        pieces += [spm.id_to_piece(i) for i in range(3, len(spm))]
    ids = {piece: i for i, piece in enumerate(dict.fromkeys([*pieces, "<pad>"]))}
    (folder / "vocab.json").write_text(json.dumps(ids))
    pad = ids["<pad>"]
    settings = {"decoder_start_token_id": pad, "bad_words_ids": [[pad]]}
    (folder / "generation_config.json").write_text(json.dumps(settings))


def test_same_ids_and_text(tmp_path):
    from transformers import MarianTokenizer

    write(tmp_path)
    theirs = MarianTokenizer.from_pretrained(tmp_path)
    ours = Tokenizer.load(tmp_path)
    ours.save(tmp_path / "saved")
    for tokenizer in (ours, Tokenizer.load(tmp_path / "saved")):
        assert tokenizer.encode_batch(TEXTS) == theirs(TEXTS).input_ids
        assert tokenizer.decode(theirs(text_target=WORDS["target"]).input_ids) == WORDS["target"]
        assert tokenizer.start_id == tokenizer.pad_id == theirs.pad_token_id
        assert (tokenizer.stop_ids, tokenizer.banned_ids) == ((0,), (theirs.pad_token_id,))


def test_comes_with_the_model(tmp_path, models, random_variables):
    from jaxformer import hub

    hub.export_hf(tmp_path, models["marian"], random_variables(models["marian"]))
    write(tmp_path)
    tokenizer = hub.import_model(tmp_path)[2]
    assert tokenizer.decode(tokenizer.encode(TEXTS[0])) == TEXTS[0]


@pytest.mark.parametrize("options", [{"model_type": "bpe"}, {"add_dummy_prefix": False}])
def test_another_kind_of_model_is_not_guessed_at(options, tmp_path):
    write(tmp_path, **options)
    with pytest.raises(InputError, match=next(iter(options))):
        Tokenizer.load(tmp_path)


def test_separate_vocabularies_and_a_damaged_file(tmp_path, caplog, models, random_variables):
    from jaxformer import hub

    hub.export_hf(tmp_path, models["marian"], random_variables(models["marian"]))
    write(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"separate_vocabs": true}')
    assert hub.import_model(tmp_path)[2] is None
    assert "separate vocabularies" in caplog.text
    (tmp_path / "source.spm").write_bytes((tmp_path / "source.spm").read_bytes()[:300])
    with pytest.raises(InputError, match=r"source\.spm is damaged"):
        hub.import_model(tmp_path)
