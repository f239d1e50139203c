"""Runs in which only some weights train."""

import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jaxformer as jf
from jaxformer.config import MeshConfig
from jaxformer.distributed.mesh import build_mesh
from jaxformer.models import count_params
from jaxformer.training.compiled_step import CompiledStep
from jaxformer.training.prepared_run import prepare_run
from jaxformer.training.trainer import Trainer

CONFIG = jf.ModelConfig(vocab_size=259, width=16, heads=2, layers=1, max_len=32, dropout=0.1)


@pytest.fixture(scope="module")
def tuned(tiny, random_variables, tmp_path_factory):
    """The settings of a LoRA run, its folder, its result and its parent's weights."""
    root, model = tmp_path_factory.mktemp("lora"), jf.LanguageModel(CONFIG)
    variables = random_variables(model)
    jf.save(root / "parent", model, variables, jf.Tokenizer.train("byte", []))
    changes = {"lora.rank": 2, "train.frozen_dtype": "bfloat16", "train.eval_every": 8}
    settings = tiny(init_from=str(root / "parent"), **changes)
    return settings, root / "run", jf.train(settings, out=root / "run"), variables["params"]


def test_only_the_adapters_train_and_loading_merges_them(tuned, logged):
    _, folder, result, before = tuned
    assert result["trained_parameters"] == 2 * (4 * (16 + 16) + 2 * (16 + 64))
    assert result["parameters"] == count_params(before)
    rows = logged(folder)
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert rows[-1]["valid_loss"] == pytest.approx(result["valid"]["loss"])
    assert jf.evaluate(folder)["valid"] == pytest.approx(result["valid"], rel=1e-5)

    after = flatten_dict(jf.load(folder).variables["params"], sep="/")
    for path, old in flatten_dict(before, sep="/").items():
        old = np.asarray(old)
        held = old.astype(jnp.bfloat16).astype("f") if path.endswith(("kernel", "table")) else old
        change = np.asarray(after[path]) - held
        if "blocks" in path and path.endswith("kernel"):
            assert np.linalg.matrix_rank(change[0], tol=1e-5) == 2
        else:
            assert not change.any()


def test_checkpoints_and_the_optimizer_leave_frozen_weights_out(tuned):
    settings, folder, result, _ = tuned
    run = prepare_run(settings)
    state = CompiledStep(run.config, run.task.model, build_mesh(MeshConfig())).abstract_state
    moments = count_params([x for x in jax.tree.leaves(state.opt_state) if x.ndim])
    assert moments == 2 * result["trained_parameters"]
    holding = [p for p in folder.rglob("_METADATA") if "embedding" in p.read_text()]
    assert [p.relative_to(folder).parts[0] for p in holding] == ["frozen"]


def test_resuming_is_exact_even_if_the_frozen_weights_are_lost(
    tuned, tmp_path, same_weights, logged, caplog
):
    settings, unbroken, _, _ = tuned
    advance, folder = Trainer.advance, tmp_path / "run"

    def advance_and_signal(run, *outcome):
        advance(run, *outcome)
        if run.step == 3:
            signal.raise_signal(signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(jf.RunError, match="at step 3"):
        patch.setattr(Trainer, "advance", advance_and_signal)
        jf.train(settings, out=folder)
    with pytest.raises(jf.InputError, match=r"lora\.rank: 2 there, 4 here"):
        jf.train(settings, ["lora.rank=4"], out=folder)
    jf.train(settings, out=folder)
    assert logged(folder) == logged(unbroken)

    shutil.rmtree(folder / "frozen")
    with pytest.raises(jf.InputError, match=r"frozen weights.*gone or damaged"):
        jf.load(folder)
    jf.train(settings, out=folder)
    assert "made again" in caplog.text
    assert same_weights(folder, unbroken)


def test_adapters_on_random_weights_get_a_warning(tiny):
    notes = prepare_run(tiny(**{"lora.rank": 2})).task.corpus.notes
    assert any("frozen random weights" in note for note in notes)
