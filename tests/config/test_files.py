"""YAML files, presets and overrides, as people write them."""

import pytest

import jaxformer as jf
from jaxformer.config import RunConfig, load_config, presets

TEXT = "# Café\nmodel:\n  layers: 2\n\noptimizer:\n  learning_rate: 1e-3\n"


@pytest.fixture
def write(tmp_path):
    def write(text, name="run.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(write, encoding, ending):
    config = load_config(write(TEXT.replace("\n", ending).encode(encoding)))
    assert config == RunConfig(model=jf.ModelConfig(layers=2))


def test_an_exponent_is_a_number_even_where_no_type_says_so(write):
    config = load_config(write("model: {options: {a: 1e-3}}"), ["model.options.b=2E+2"])
    assert dict(config.model.options) == {"a": 0.001, "b": 200.0}


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("optimizer.learning_rate=3e-4", 0.0003),
        ("model.residual=False", False),
        ("model.position=none", "none"),
        ("model.window=none", None),
        ("optimizer.clip_norm=null", None),
        ("data.prefix=translate a=b: ", "translate a=b: "),
        ("data.train=2024", "2024"),
        ("data.train=[*.en, b.de]", ("*.en", "b.de")),
    ],
)
def test_overrides(override, value):
    section, name = override.partition("=")[0].split(".")
    config = load_config({"model": {"window": 4}}, [override])
    assert getattr(getattr(config, section), name) == value


def test_a_file_lies_over_its_base_and_under_its_overrides(write):
    write("model: {layers: 2, heads: 2, width: 8}\ndata: {train: a.txt}", "shared/base.yaml")
    text = write("", "shared/a.txt")
    path = write("base: shared/base.yaml\nmodel.heads: 4\nmodel: {width: 16}")
    config = load_config(path, ["model.width=32"])
    assert (config.model.layers, config.model.heads, config.model.width) == (2, 4, 32)
    assert config.data.train == str(text.resolve())


def test_new_training_data_drops_the_inherited_splits():
    base = {"data": {"train": "a", "valid": "b", "test": "c"}}
    data = load_config(base, ["data.test=e", "data.train=d"]).data
    assert (data.train, data.valid, data.test) == ("d", None, "e")


@pytest.mark.parametrize("name", presets())
def test_every_preset_loads_and_can_be_a_base(name):
    assert load_config({"base": name, "seed": 7}) == load_config(name, ["seed=7"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {layer: 2}", "Unknown key 'model.layer'. Did you mean 'model.layers'"),
        ("heads: 2", "Did you mean 'model.heads'"),
        ("optimizer: {lr: 1}", "Did you mean 'optimizer.learning_rate'"),
        ("model: small", "model is a section"),
        ("train: {steps: many}", "train.steps is 'many'"),
        ("model: {heads: 5}", "does not divide"),
        ("model: {rope_scaling: {factor: 2}}", "model.rope_scaling.kind is missing"),
        ("data: {max_len: 500}", "beyond the 128 learned positions"),
        ("seed: 1\nseed: 2", "'seed' appears twice"),
        ("model:\n\tlayers: 2", "not valid YAML"),
        ("# é".encode("latin-1"), "UTF-8"),
        ("seed: !!python/name:builtins.print", "not valid YAML"),
        ("", "should hold `key: value` lines"),
        ("base: run.yaml", "its own base"),
        ("base: nowhere", "neither a file nor a preset"),
        ("base: [a, b]", "`base` must name"),
        ("format_version: 99", "Upgrade"),
        ("variants: {}", "jaxformer ablate"),
    ],
)
def test_bad_files(write, text, message):
    with pytest.raises(jf.InputError, match=message):
        load_config(write(text))


@pytest.mark.parametrize(
    ("override", "message"),
    [("steps", "not an override"), ("=3", "not an override"), ("seed.x=1", "seed is")],
)
def test_bad_overrides(override, message):
    with pytest.raises(jf.InputError, match=message):
        load_config({}, [override])
