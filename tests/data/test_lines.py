import codecs
import io

import pytest

from jaxformer.data import read_lines
from jaxformer.data.readers import lines
from jaxformer.errors import InputError


def read(content, encoding=None):
    return list(read_lines(io.BytesIO(content), "in.txt", encoding))


@pytest.fixture(autouse=True, params=[1, 3, 1 << 20])
def block_size(request, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK", request.param)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\rb\u2028c\x85d\ne\n", ["a\rb\u2028c\x85d", "e"]),
        ("a\r\n\r\nb", ["a", "", "b"]),
        ("a\r\rb\r", ["a", "", "b"]),
        ("a\nb\r", ["a", "b\r"]),
        ("\n\n", ["", ""]),
        ("", []),
    ],
)
def test_what_ends_a_line(text, expected):
    assert read(text.encode()) == expected


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_decides_the_encoding(codec):
    content = "\ufeffGrüße 😀\r\nzwei\r\n".encode(codec)
    assert read(content) == read(content, "latin-1") == ["Grüße 😀", "zwei"]


def test_another_encoding_is_named_with_its_line_and_setting():
    content = "one\r\ntwö\r\n".encode() + "Grüße\r\n".encode("latin-1")
    with pytest.raises(InputError, match=r"in\.txt, line 3, .*UTF-8.*data\.encoding"):
        read(content)
    assert read(content, "latin-1")[2] == "Grüße"


def test_a_file_that_ends_inside_a_character_is_refused():
    with pytest.raises(InputError, match="line 2"):
        read(codecs.BOM_UTF8 + "a\nü".encode()[:-1])


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(InputError, match="not a text encoding"):
        read(b"a", encoding)


def test_a_line_is_given_before_the_next_is_read():
    class Terminal:
        def __init__(self):
            self.typed = [b"a\n", b"\n", b"b\r\n", b""]

        def read1(self, size):
            return self.typed.pop(0)

        read = None

    terminal = Terminal()
    left = [(line, len(terminal.typed)) for line in read_lines(terminal, "standard input")]
    assert left == [("a", 3), ("", 2), ("b", 1)]
