import os
import subprocess
import sys

import pytest

PLUGIN = "import os; print(os.environ.get('GLIBC_TUNABLES'), flush=True); os._exit(0)"


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has glibc's tunables.")
@pytest.mark.parametrize("own", [None, "glibc.malloc.hugetlb=0"])
def test_a_study_asks_for_huge_pages_unless_the_user_has_chosen(own, tmp_path):
    (plugin := tmp_path / "a plug-in.py").write_text(PLUGIN)
    env = {key: value for key, value in os.environ.items() if key != "GLIBC_TUNABLES"}
    env |= {"GLIBC_TUNABLES": own} if own else {}
    command = [sys.executable, "-m", "jaxformer", "ablate", "--plugin", plugin]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout.strip() == (own or "glibc.malloc.hugetlb=1"), done.stderr
