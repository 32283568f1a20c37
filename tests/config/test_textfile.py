import pytest

from raydlio.config.textfile import read_lines, read_text
from raydlio.errors import ConfigError

TEXT = "a: 1\n# café\n"
READERS = [read_text, lambda path, what: "".join(read_lines(path, what))]


@pytest.mark.parametrize("read", READERS, ids=["whole", "by line"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_utf8_files_that_were_joined_read_as_plain_text(tmp_path, read, encoding, line_end):
    (tmp_path / "file").write_bytes(2 * TEXT.replace("\n", line_end).encode(encoding))
    assert read(tmp_path / "file", "hostfile") == 2 * TEXT


@pytest.mark.parametrize("read", READERS, ids=["whole", "by line"])
@pytest.mark.parametrize(
    ("content", "line", "byte"),
    [
        (TEXT.encode("utf-16"), 1, "0xff"),
        (TEXT.encode("utf-16-le"), 1, "0x00"),
        (TEXT.encode("cp1252"), 2, "0xe9"),
        (b"#\r" * 10_000 + TEXT.encode("cp1252"), 10_002, "0xe9"),
    ],
    ids=["utf-16", "utf-16 without a mark", "cp1252", "far into the file"],
)
def test_another_encoding_is_refused_with_line_cause_and_fix(tmp_path, read, content, line, byte):
    (path := tmp_path / "file").write_bytes(content)
    with pytest.raises(ConfigError) as caught:
        read(path, "hostfile")
    assert caught.value.message == f"{path}, line {line}: not UTF-8 text (byte {byte})"
    assert "Save it as UTF-8" in caught.value.hint
