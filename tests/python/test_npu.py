import subprocess
import sys
from pathlib import Path


def test_the_ascend_route():
    checks = Path(__file__).parent / "npu/checks.py"
    result = subprocess.run([sys.executable, "-m", "pytest", "-q", checks], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
