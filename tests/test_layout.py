import ast
import subprocess
import sys
from pathlib import Path

import jaxformer as jf

PACKAGE = Path(jf.__file__).parent
LAYERS = (
    "errors paths config nn models decoding data hub analysis reports tasks distributed runs "
    "training planning studies api launch cli"
)


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                if name.startswith("jaxformer.") and "__version__" not in name:
                    yield name.split(".")[1]


def test_imports_point_one_way():
    order = LAYERS.split()
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not layer.startswith("__"):
            later = set(imported_layers(path)) - set(order[: order.index(layer) + 1])
            assert not later, f"{path} imports {later}"


def test_the_public_names():
    assert set(jf.__all__) == {
        *("ModelConfig", "RuntimeConfig", "register", "InputError", "RunError", "Tokenizer"),
        *("LanguageModel", "Classifier", "Encoder", "Seq2Seq"),
        *("init_cache", "generate", "beam_search", "trace", "check", "inspect"),
        *("TrainState", "make_train_step", "cross_entropy"),
        *("train", "ablate", "evaluate", "load", "save"),
    }
    assert all(callable(getattr(jf, name)) for name in jf.__all__)


def test_help_imports_nothing_heavy():
    program = (
        "import sys; from jaxformer.cli import build_app;"
        "build_app()(['--help'], standalone_mode=False);"
        "print({'jax', 'numpy', 'pydantic', 'scipy', 'matplotlib'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "ablate" in output
    assert output.endswith("set()\n")
