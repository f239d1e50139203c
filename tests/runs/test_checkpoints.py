"""What counts as damage, what becomes of it, and folders whose names look like patterns."""

import itertools
import shutil

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.paths import as_path
from jaxformer.runs.checkpoints import Checkpoints, saved_steps

AWKWARD = "run [v2] **?{a} 实验"
ARRAY = b"\x28\xb5\x2f\xfd"  # Zstandard's magic number, with which a stored array begins.


def weights(step):
    return {"kernel": jax.device_put(np.random.default_rng(step).random((40, 40), np.float32))}


def newest(folder, keep=3):
    step, trees, _ = Checkpoints(folder, keep).restore_newest({"params": weights(0)})
    np.testing.assert_array_equal(trees["params"]["kernel"], weights(step)["kernel"])
    return step


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    checkpoints = Checkpoints(tmp_path_factory.mktemp("written") / "checkpoints", keep=3)
    for step in (1, 2):
        checkpoints.save(step, {"params": weights(step)}, {})
    checkpoints.close()
    return checkpoints.folder


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "checkpoints")


def test_a_run_in_a_folder_named_like_a_pattern_saves_resumes_and_opens(
    tiny, tmp_path, same_weights
):
    out = tmp_path / "study [1]" / AWKWARD
    expected = jf.train(tiny(), out=out)
    loaded = jf.load(out)
    jf.save(copy := tmp_path / "model[0]", loaded.model, loaded.variables, loaded.tokenizer)
    shutil.rmtree(out / "checkpoints" / "8")
    assert jf.train(tiny(), out=out)["valid"] == expected["valid"]
    assert same_weights(out, copy)
    assert not (out / "damaged").exists()


def test_success_is_not_reported_for_weights_that_do_not_open(tiny, tmp_path, monkeypatch):
    """With nothing found by its glob, Orbax writes no manifest and reports no error."""
    model = jf.LanguageModel(jf.ModelConfig(width=16, layers=1, heads=2))
    shapes = jf.models.param_shapes(model)
    variables = {"params": jax.tree.map(lambda leaf: np.ones(leaf.shape), shapes)}
    jf.save(tmp_path / "model", model, variables)
    with monkeypatch.context() as patch:
        patch.setattr(type(as_path(tmp_path)), "glob", lambda *arguments: iter(()))
        with pytest.raises(jf.RunError, match=r"step 8 .* does not open"):
            jf.train(tiny(**{"train.checkpoint_every": 8}), out=tmp_path / "run")
        with pytest.raises(jf.RunError, match="does not open"):
            jf.save(tmp_path / "model", model, variables, overwrite=True)
    assert saved_steps(as_path(tmp_path / "model" / "checkpoints")) == [0]
    assert not (tmp_path / "run" / "result.json").exists()


@pytest.mark.parametrize(
    ("file", "harm"),
    [
        *itertools.product(
            ["params/manifest.ocdbt", "params/d/*", "params/*/d/*", "info/metadata"],
            ["missing", "empty", "half", "one bit"],
        ),
        ("params/_METADATA", "half"),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_whole(file, harm, folder, contents):
    path = max((folder / "2").glob(file), key=lambda path: path.stat().st_size)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 128
    path.write_bytes(data[: {"empty": 0, "half": len(data) // 2}.get(harm)])
    if harm == "missing":
        path.unlink()
    before = sorted(contents(folder / "2").values())
    assert newest(folder, keep=None) == 1
    assert saved_steps(as_path(folder)) == [1, 2]
    assert newest(folder) == 1
    assert saved_steps(as_path(folder)) == [1]
    assert sorted(contents(folder.parent / "damaged" / "checkpoints-2").values()) == before


@pytest.mark.parametrize("file", ["params/manifest.ocdbt", "params/d/*", "info/metadata"])
def test_a_flipped_bit_anywhere_in_an_index_is_damage(file, folder):
    """Which decoder notices it, and in what words, depends on the place."""
    (path,) = (folder / "2").glob(file)
    sound = path.read_bytes()
    for place in range(0, len(sound), 3):
        data = bytearray(sound)
        data[place] ^= 1 << place % 8
        path.write_bytes(data)
        assert Checkpoints(folder).sound_params(2, weights(0)) is None, place


def test_a_step_that_is_damaged_twice_keeps_both_copies(written, folder):
    for _ in range(2):
        shutil.copytree(written / "2", folder / "2", dirs_exist_ok=True)
        (folder / "2" / "info" / "metadata").write_text('{"checksums": {"params": 0}}')
        assert newest(folder) == 1
    names = sorted(path.name for path in (folder.parent / "damaged").iterdir())
    assert names == ["checkpoints-2", "checkpoints-2-2"]


@pytest.mark.parametrize(
    "error",
    [
        ValueError("ABORTED: All 32 retry attempts failed: NOT_FOUND or DATA_LOSS in its text"),
        Exception("Service Unavailable, 503"),
        ValueError("FAILED_PRECONDITION: Transport endpoint is not connected"),
        PermissionError(13, "Permission denied"),
        MemoryError(),
    ],
)
def test_any_other_failure_is_no_proof_of_damage(error, folder, monkeypatch, contents):
    def failing(*arguments):
        raise error

    before = contents(folder.parent)
    monkeypatch.setattr(Checkpoints, "_read", failing)
    with pytest.raises(jf.RunError, match=r"step 2 .* left as it is"):
        newest(folder)
    assert contents(folder.parent) == before


def test_one_bad_reading_is_no_proof_of_damage(folder, monkeypatch):
    read, wrong = Checkpoints._read, [{"params": weights(7)}]

    def wrong_once(*arguments):
        trees, info = read(*arguments)
        return wrong.pop() if wrong else trees, info

    monkeypatch.setattr(Checkpoints, "_read", wrong_once)
    assert newest(folder) == 2
    assert not wrong


@pytest.mark.parametrize(
    ("out", "message"),
    [("s3://bucket/run", "mount it"), ("gs:/bucket/run", "two slashes"), ("gs://", "BUCKET")],
)
def test_an_address_that_cannot_be_used_makes_no_local_folder(
    out, message, tiny, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jf.InputError, match=message):
        jf.train(tiny(), out=out)
    assert not list(tmp_path.iterdir())
