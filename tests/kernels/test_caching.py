import shutil
import subprocess
import sys

from metaopt.kernels import caching

KERNEL = """
import sys

import numpy as np
from caching import cached
from helper import factor

@cached
def scaled(x):
    return np.full(1, x * factor())

print(scaled(3)[0], sum(scaled.stats.cache_hits.values()), "numba.np.linalg" in sys.modules)
"""


def test_a_kernel_is_loaded_without_numbas_compiler_until_a_file_that_it_calls_changes(tmp_path):
    (folder := tmp_path / "kernels").mkdir()
    (tmp_path / "draws.py").touch()
    shutil.copy(caching.__file__, folder)
    (folder / "kernel.py").write_text(KERNEL)

    def run(factor):
        (folder / "helper.py").write_text(f"import numba\nfactor = numba.njit(lambda: {factor})")
        return subprocess.check_output([sys.executable, "-B", folder / "kernel.py"], text=True).split()

    assert run(2) == ["6", "0", "True"]
    assert run(2) == ["6", "1", "False"]
    assert run(7) == ["21", "0", "True"]
