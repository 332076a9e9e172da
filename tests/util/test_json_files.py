import pytest

from jaxgpt.errors import UserError
from jaxgpt.util.json_files import LARGEST_BYTES, read_json_object, read_stored_object

CLEAN = '{\n "path": "é //a /*b*/ #c ,] \\" NaN",\n "sizes": [1, 2],\n "inner": {"path": 1}\n}\n'
VALUE = {"path": 'é //a /*b*/ #c ,] " NaN', "sizes": [1, 2], "inner": {"path": 1}}

SAVED = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16, big-endian and unmarked": CLEAN.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "comments and CR": CLEAN.replace("{\n", '{ // "x": {\r # y\r /* z\n } */\n').encode(),
    "a comment's marks in another": CLEAN.replace("{\n", '{ // /* "\n /* # " */ # /* "\n').encode(),
    "trailing commas": CLEAN.replace("2]", "2, ]").replace("1}\n", "1,}, // last\n").encode(),
    "a key repeated with its value": CLEAN.replace(' "inner"', ' "sizes": [1,2],\n "inner"').encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them_read_as_the_clean_one(form, tmp_path):
    (tmp_path / "à b.json").write_bytes(SAVED[form])
    assert read_json_object(tmp_path / "à b.json") == VALUE


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b'{"a": 1,\n"b": {"a": 3},\n"a": 2}', '"a" is given twice in one object, as 1 and as 2'),
        (b'{\n"a": NaN}', "line 2, column 6: there is no NaN"),
        (b'{\n"a": -Infinity}', "line 2.*Infinity"),
        (b'{\n\n"a": "\xe9"}', "line 3.*UTF-8"),
        (b'{\n"a": True}', "line 2.*true, false and null"),
        (b"{\n'a': 1}", "line 2.*double quotes"),
        (b'{\n"a": $BATCH}', "line 2.*shell variable"),
        (b'/* a\n b */ {"a": 1\n"b": 2}', "line 2, column 14.*missing comma"),
        (b'{"a": [,]}', "line 1.*not valid JSON"),
        (b'{"a": 1}\n/* {', "line 2.*unterminated comment"),
        (b'{"a": 1}\n{"a": 2}', "line 2.*expecting end of file"),
        (b'{"a": [1,\n', "line 1, column 7.*unterminated array"),
        (b'{"a":\n', "line 2.*ends before"),
        (b'# "a\n{"a": 1, # /*\n"b": ?}', "line 3, column 6"),
        (b'{\r"a": 1,\r"b": ?}', "line 3, column 6"),
        (b"", "empty"),
        (b"[1]", "one JSON object"),
        pytest.param(b"[" * 100_000, "too deeply|ends before", id="deep"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(raw, message, tmp_path):
    (tmp_path / "bad.json").write_bytes(raw)
    with pytest.raises(UserError, match=f"bad.json.*({message})"):
        read_json_object(tmp_path / "bad.json")


def test_a_path_that_is_not_utf8_reads_back(tmp_path):
    (tmp_path / "config.json").write_text('{"path": "caf\\udce9"}')
    assert read_json_object(tmp_path / "config.json") == {"path": "caf\udce9"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
def test_a_stored_file_is_read_in_any_encoding_and_its_fault_named(encoding, tmp_path):
    (tmp_path / "a.json").write_text(CLEAN, encoding)
    assert read_stored_object(tmp_path / "a.json") == VALUE
    (tmp_path / "a.json").write_text(CLEAN[:-2], encoding)
    with pytest.raises(UserError, match=r"a\.json, line 5.*ends before"):
        read_stored_object(tmp_path / "a.json")


def test_a_missing_or_huge_file_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"Can't read .*big\.json"):
        read_json_object(tmp_path / "big.json")
    with (tmp_path / "big.json").open("wb") as file:
        file.truncate(100 * LARGEST_BYTES)
    with pytest.raises(UserError, match="over 16 MiB"):
        read_json_object(tmp_path / "big.json")
