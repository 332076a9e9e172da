"""The manual is current: its generated page, its links, its config keys, and the commands in its `sh` blocks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jaxgpt.config import SETTINGS
from jaxgpt.config.reference import page
from jaxgpt.config.schema import GROUPS

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(path):
    return "".join(re.findall(r"^```sh\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE))


def test_the_config_reference_is_current():
    assert (ROOT / "docs" / "config.md").read_text() == page(), "python -m jaxgpt.config.reference > docs/config.md"


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_and_config_keys_exist(path):
    text = path.read_text()
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (path.parent / link).exists()] == []
    keys = re.findall(r"--config\.([a-z]+\.[a-z_0-9]+)", text)
    assert [key for key in keys if key not in SETTINGS and key.split(".")[0] in GROUPS] == []


def test_the_readme_lists_every_page():
    assert [path.name for path in PAGES[1:] if f"(docs/{path.name})" not in PAGES[0].read_text()] == []


@pytest.mark.package
@pytest.mark.parametrize("path", [path for path in PAGES if commands(path)], ids=lambda path: path.name)
def test_the_commands_of_a_page_run(path, tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    script = 'jaxgpt() { python -m jaxgpt "$@"; }\n' + commands(path)
    result = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr[-3000:]
