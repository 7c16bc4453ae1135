import subprocess

import pytest


@pytest.fixture
def spills(tmp_path, monkeypatch):
    """Compiles a Triton kernel for a card that need not be there, and tells whether registers spill."""
    triton = pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def compiled(kernel, capability, options=None, constants=None):
        signature = {
            x.name: "constexpr" if x.is_constexpr else "i32" if x.do_not_specialize else "*fp32" for x in kernel.params
        }
        aligned = {(x.num,): [["tt.divisibility", 16]] for x in kernel.params if signature[x.name] == "*fp32"}
        source, cubin = triton.compiler.ASTSource(kernel, signature, constants, aligned), tmp_path / "kernel.cubin"
        target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
        cubin.write_bytes(triton.compile(source, target, options).asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        return not (" STACK:0 " in usage and " LOCAL:0 " in usage)

    return compiled
