"""What `lint-imports` cannot see, as torch's CUDA side is reached with no import of its own."""

import re
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "colbert_pyserini"


def test_only_the_gpu_package_touches_cuda():
    touching = re.compile(r"torch\.(cuda|accelerator)|\.cuda\(|libcuda|GpuResources|index_cpu_to_gpu")
    packages = {
        path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py") if touching.search(path.read_text())
    }
    assert packages == {"gpu"}
