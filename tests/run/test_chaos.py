import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.cluster
def test_a_run_that_is_killed_moved_damaged_and_laid_out_anew_loses_nothing():
    script = Path(__file__).resolve().parents[2] / "benchmarks" / "chaos.py"
    environment = os.environ | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    result = subprocess.run([sys.executable, script, "--kills=5"], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith("5 kills")
    assert "No history was lost" in result.stdout
