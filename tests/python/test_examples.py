import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.hub
def test_the_harness_scores_a_quantised_model(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    command = [sys.executable, "examples/score.py", model, "examples/tasks/capitals.yaml", "--quantize", "q8_0"]
    environment = os.environ | {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path)}
    output = subprocess.check_output([*command, "--batch-size", "4"], cwd=Path(__file__).parents[2], env=environment)
    # A broken model knows no capital, and this one knows most.
    assert json.loads(output)["capitals"]["exact_match,none"] >= 0.7
