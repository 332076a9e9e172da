"""The table of faults is current, and the command that plants them tells a failed check from any other failure."""

import ast
import runpy

import pytest

from tests.conftest import ROOT

SCRIPT = runpy.run_path(str(ROOT / "benchmarks" / "planted_faults.py"))


def test_each_faults_text_occurs_once_and_its_test_exists():
    for fault in SCRIPT["FAULTS"]:
        source = (ROOT / "jaxgpt" / fault.file).read_text()
        assert source.count(fault.text) == 1, fault.name
        assert ast.dump(ast.parse(source.replace(fault.text, fault.replacement))) != ast.dump(ast.parse(source))
        file, name = fault.test.partition("[")[0].split("::")
        assert f"\ndef {name}(" in (ROOT / "tests" / file).read_text(), fault.name


@pytest.mark.long
def test_only_a_failed_check_counts_as_caught(tmp_path, capsys):
    for folder in SCRIPT["COPIED"]:
        (tmp_path / folder).mkdir()
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "jaxgpt" / "__init__.py").write_text("def double(x):\n    return 2 * x\n")
    (tmp_path / "tests" / "test_it.py").write_text(
        "from jaxgpt import double\ndef test_right(): assert double(2) == 4\ndef test_wrong(): assert double(2) == 5\n"
    )

    def check(*changes, test="test_it.py::test_right"):
        faults = [SCRIPT["Fault"]("", "", "__init__.py", *change, test) for change in changes]
        return SCRIPT["check"](faults, tmp_path), [line.split()[0] for line in capsys.readouterr().out.splitlines()]

    assert check(("2 *", "3 *")) == (True, ["caught", "1"])
    assert check(("2 *", "2 +")) == (False, ["MISSED", "0"])
    crash, no_import, no_text = ("2 *", "y *"), ("def double", "def triple"), ("4 *", "3 *")
    assert check(crash, no_import, no_text) == (False, ["BROKEN"] * 3 + ["0"])
    for test in ("test_it.py::test_wrong", "test_it.py::test_absent"):
        assert check(("2 *", "3 *"), test=test) == (False, ["With"])
