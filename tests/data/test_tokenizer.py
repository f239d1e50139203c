import json

import pytest
import tokenizers

from jaxformer.data import Tokenizer
from jaxformer.data.tokenizers import vocabulary
from jaxformer.errors import InputError

TEXT = "The cat sat.\tDie Katze saß  hier 😀\n猫 </s> <pad> ▁ it's 12 . "
KINDS = ["char", "byte", "bpe"]


def trained(kind, **options):
    return Tokenizer.train(kind, [TEXT] * 3, vocab_size=280, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_text_survives_and_special_names_stay_text(kind):
    tokenizer = trained(kind)
    ids = tokenizer.encode(TEXT)
    assert tokenizer.decode(ids) == TEXT
    assert not {*tokenizer.banned_ids, *tokenizer.stop_ids} & set(ids)
    assert tokenizer.encode_batch([TEXT, ""]) == [ids, []]
    assert max(ids) < tokenizer.vocab_size <= 280


@pytest.mark.parametrize("kind", KINDS)
def test_saving_keeps_everything(kind, tmp_path):
    tokenizer = trained(kind, task="translation", lowercase=True)
    tokenizer.save(tmp_path / "t")
    for loaded in Tokenizer.load(tmp_path / "t"), Tokenizer.load(tmp_path / "t/tokenizer.json"):
        assert loaded.fingerprint == tokenizer.fingerprint
        assert loaded.encode(TEXT) == tokenizer.encode(TEXT.lower())
    assert trained(kind, task="translation", lowercase=True).fingerprint == tokenizer.fingerprint
    assert trained(kind, task="translation").fingerprint != tokenizer.fingerprint


def test_each_task_has_its_template():
    pieces = {
        task: (t := trained("char", task=task)).pieces(t.encode("at"))
        for task in ("lm", "translation", "classification")
    }
    assert pieces == {
        "lm": ["a", "t"],
        "translation": ["a", "t", "</s>"],
        "classification": ["<s>", "a", "t"],
    }


def test_each_unseen_character_is_one_unknown_token():
    tokenizer = trained("char")
    assert tokenizer.pieces(tokenizer.encode("aЖЖ")) == ["a", "<unk>", "<unk>"]


def test_an_emoji_of_four_bytes_streams_once_it_is_whole():
    tokenizer = trained("byte")
    stream, ids = tokenizer.stream(tokenizer.encode("ß")), tokenizer.encode("😀")
    assert [stream.push(i) for i in ids] == ["", "", "", "😀"]
    assert tokenizer.pieces(ids) == ["\\xf0", "\\x9f", "\\x98", "\\x80"]
    assert (stream.push(ids[0]), stream.flush(), stream.flush()) == ("", "\ufffd", "")


def test_streaming_keeps_the_spaces_that_a_first_token_would_lose():
    vocab = [("<unk>", 0.0), ("</s>", 0.0), ("▁a", -1.0), ("▁b", -1.0), ("c", -1.0)]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(vocab, 0))
    backend.decoder = tokenizers.decoders.Metaspace()
    stream = Tokenizer.from_backend(backend).stream([2, 1])
    assert [stream.push(i) for i in [3, 4, 1, 2]] == [" b", "c", "", " a"]


def test_bpe_learns_from_an_even_sample_of_bounded_size(monkeypatch):
    monkeypatch.setattr(vocabulary, "SAMPLE_BYTES", 2000)
    texts = ["early words"] * 5000 + ["later lines"] * 5000
    assert 1000 < sum(map(len, vocabulary._sample(texts))) <= 2000
    tokenizer = Tokenizer.train("bpe", iter(texts), vocab_size=300)
    assert [len(tokenizer.encode(text)) for text in (texts[0], texts[-1])] == [2, 2]


def test_a_folder_with_only_a_wordpiece_vocabulary(write, tmp_path):
    write("bert/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhi\n##s\nHi\n")
    tokenizer = Tokenizer.load(tmp_path / "bert")
    assert (tokenizer.encode("His x"), tokenizer.pad_id) == ([2, 5, 6, 1, 3], 0)
    write("bert/tokenizer_config.json", '{"do_lower_case": false}')
    assert Tokenizer.load(tmp_path / "bert").encode("His") == [2, 7, 6, 3]


def test_special_ids_come_from_the_files_beside_the_vocabulary(write, tmp_path):
    vocab = ["<s>", "<pad>", "</s>", "a", "b", "ab", "Ġ"]
    write("m/vocab.json", json.dumps({token: i for i, token in enumerate(vocab)}))
    write("m/merges.txt", "#version: 0.2\na b\n")
    write("m/config.json", '{"decoder_start_token_id": 2, "forced_bos_token_id": 0}')
    write("m/generation_config.json", '{"eos_token_id": [2, 6], "bad_words_ids": [[1], [3, 4]]}')
    Tokenizer.load(tmp_path / "m").save(tmp_path / "saved")
    for t in Tokenizer.load(tmp_path / "m"), Tokenizer.load(tmp_path / "saved"):
        assert t.encode("ab a") == [0, 5, 6, 3, 2]
        assert (t.start_id, t.forced_ids, t.stop_ids, t.banned_ids) == (2, (0,), (2, 6), (1,))


def test_stored_truncation_and_padding_are_turned_off(tmp_path):
    backend = trained("byte").backend
    backend.enable_truncation(2)
    backend.enable_padding(length=9)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert len(Tokenizer.load(tmp_path).encode("abcde")) == 5


def test_a_chat_template_renders_in_a_sandbox(write, tmp_path):
    trained("byte").save(tmp_path)
    messages = [{"role": "user", "content": "<b>{{ 1 }}"}]
    with pytest.raises(InputError, match="no chat template"):
        Tokenizer.load(tmp_path).apply_chat_template(messages)
    template = (
        "{% for m in messages %}\n{% generation %}{{ m.content | tojson }}{% endgeneration %}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}bot:{% endif %}"
    )
    write("chat_template.jinja", template)
    assert Tokenizer.load(tmp_path).apply_chat_template(messages) == '"<b>{{ 1 }}"</s>bot:'
    write("chat_template.jinja", "{{ messages.clear() }}")
    with pytest.raises(InputError, match="unsafe"):
        Tokenizer.load(tmp_path).apply_chat_template(messages)


def test_bad_input(write, tmp_path):
    for call, message in [
        (lambda: Tokenizer.train("bep", []), "Did you mean 'bpe'"),
        (lambda: Tokenizer.train("bpe", [], vocab_size=100), "starts from 259"),
        (lambda: Tokenizer.load(tmp_path), "no tokenizer.json"),
        (lambda: Tokenizer.load(str(tmp_path / "missing")), "no folder"),
        (lambda: Tokenizer.load("missing.json"), "no tokenizer at"),
        (lambda: Tokenizer.load(write("cut/tokenizer.json", '{"ver')), "complete tokenizer.json"),
        (lambda: trained("byte").encode("\udcff"), "not valid Unicode"),
        (lambda: trained("byte").decode([-1]), "not a token id"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parity
@pytest.mark.parametrize("kind", KINDS)
def test_transformers_loads_what_we_save(kind, tmp_path):
    from transformers import AutoTokenizer

    ours = trained(kind, task="translation")
    ours.save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(TEXT + "Ж").input_ids == ours.encode(TEXT + "Ж")
    assert theirs.decode(ours.encode(TEXT), skip_special_tokens=True) == TEXT
    assert (theirs.pad_token_id, theirs.eos_token_id) == (ours.pad_id, ours.eos_id)
    assert len(theirs) == ours.vocab_size


@pytest.mark.parity
def test_marian_files_give_the_ids_of_transformers(tmp_path):
    import sentencepiece
    from transformers import MarianTokenizer

    from jaxformer.data.datasets import toys

    pairs, tokens = toys.toy_translation()["valid"], ["</s>", "<unk>", ">>de<<"]
    for side, texts in zip(("source", "target"), zip(*pairs, strict=True), strict=True):
        with (tmp_path / f"{side}.spm").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(texts), model_writer=file, vocab_size=60, minloglevel=2
            )
        model = sentencepiece.SentencePieceProcessor(str(tmp_path / f"{side}.spm"))
        tokens += [model.id_to_piece(i) for i in range(3, 60)]
    vocab = {token: i for i, token in enumerate(dict.fromkeys([*tokens, "<pad>"]))}
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    ours, theirs = Tokenizer.load(tmp_path), MarianTokenizer.from_pretrained(tmp_path)
    for text in [source for source, _ in pairs] + [" a  ﬁne\tbär ЖЖ ", ">>de<< a dog"]:
        assert ours.encode(text) == theirs(text).input_ids
    assert ours.decode(theirs(text_target=pairs[0][1]).input_ids) == pairs[0][1]
    assert (ours.pad_id, ours.eos_id) == (theirs.pad_token_id, theirs.eos_token_id)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        "facebook/bart-large-cnn",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_real_tokenizers_match_transformers(name, tmp_path):
    from transformers import AutoTokenizer

    from jaxformer.data.datasets import toys
    from jaxformer.data.tokenizers import bulk_encode

    ours, theirs = Tokenizer.load(name), AutoTokenizer.from_pretrained(name)
    ours.save(tmp_path)
    ids = theirs(TEXT).input_ids
    assert ours.encode(TEXT) == AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids == ids
    assert Tokenizer.load(tmp_path).fingerprint == ours.fingerprint
    assert theirs.eos_token_id in (None, ours.eos_id)
    assert theirs.pad_token_id in (None, ours.pad_id)
    stream = ours.stream()
    assert "".join(map(stream.push, ids)) + stream.flush() == ours.decode(ids)
    opening, closing = ours.template
    assert opening + ours.encode(TEXT, special=False) + closing == ids
    long = toys.python_docs()[:150_000]
    chunks = [ids.tolist() for ids, _ in bulk_encode.BulkEncoder(ours).documents([(long, True)])]
    assert len(chunks) > 3
    assert [i for chunk in chunks for i in chunk] == ours.encode(long, special=False)
    if theirs.chat_template:
        chat = [{"role": "user", "content": "Hello"}]
        expected = theirs.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        assert Tokenizer.load(tmp_path).apply_chat_template(chat) == expected
