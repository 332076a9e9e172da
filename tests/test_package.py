"""The installed product, used from a folder outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxgpt import __version__
from jaxgpt.config import preset_names
from tests.support import small_flags

pytestmark = pytest.mark.package
ROOT = Path(__file__).resolve().parents[1]


def run(*words, **options):
    result = subprocess.run([str(word) for word in words], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_install_trains_resumes_plans_and_exports(source, tmp_path):
    pip, site, requirement = (sys.executable, "-m", "pip"), tmp_path / "site", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", site, requirement)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "JAX_NUM_CPU_DEVICES": "1"}}
    script = "import jaxgpt.config; print(jaxgpt.__file__, *jaxgpt.config.preset_names())"
    assert run(sys.executable, "-c", script, **outside).split() == [str(site / "jaxgpt/__init__.py"), *preset_names()]
    assert (site / "jaxgpt" / "py.typed").exists()

    def jaxgpt(*words):
        return run(site / "bin" / "jaxgpt", *words, **outside)

    assert jaxgpt("--version") == f"jaxgpt {__version__}\n"
    flags = small_flags(train__log_interval=1, train__eval_iters=0)
    jaxgpt("train", *flags, "--config.train.exit_at_iter=2")
    jaxgpt("train", *flags)
    lines = (tmp_path / "runs" / "tiny" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4]
    jaxgpt("export", "--model", "runs/tiny", "--output", "exported")
    assert json.loads((tmp_path / "exported" / "config.json").read_text())["model_type"] == "gpt2"
    jaxgpt("plan", "--config=gpt3_1_3b", "--target=h100:1x8", "--no-compile", "--output=plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["devices"] == 8
