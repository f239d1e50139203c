"""The English novels of ELTeC: which are held out, and how their TEI XML becomes text."""

from pathlib import Path
from xml.etree import ElementTree

_TEI = "{http://www.tei-c.org/ns/1.0}"
_LISTED = Path(__file__).with_name("novels.sha256").read_text().splitlines()

CHECKSUMS = {file: checksum for checksum, file in map(str.split, _LISTED)}
# No other novel is by any of these authors. They are short, since evaluation reads them whole.
_HELD_OUT = {
    "valid": ("ENG18910_Yeats.xml", "ENG19181_West.xml"),
    "test": ("ENG18490_Skene.xml", "ENG18702_Jenkins.xml", "ENG19150_Buchan.xml"),
}
SPLITS = {
    "train": tuple(file for file in CHECKSUMS if not any(file in s for s in _HELD_OUT.values()))
} | _HELD_OUT


def plain_text(path: Path) -> str:
    """The paragraphs of a novel's body, one on each line."""
    lines = []
    for body in ElementTree.parse(path).iter(f"{_TEI}body"):
        inner = {p for outer in body.iter(f"{_TEI}p") for p in outer.iterfind(f".//{_TEI}p")}
        paragraphs = (p for p in body.iter(f"{_TEI}p") if p not in inner)
        lines += [" ".join("".join(p.itertext()).split()) for p in paragraphs]
    return "".join(f"{line}\n" for line in lines if line)
