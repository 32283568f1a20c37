import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from raydlio.errors import ConfigError, DatasetError

DOCS = (Path(__file__).parents[2] / "docs" / "formats.md").read_text()


@pytest.fixture
def install(tmp_path_factory, monkeypatch):
    """Installs `my_package` with the entry point that the docs give."""

    def install(source):
        site = tmp_path_factory.mktemp("site")
        project = tomllib.loads(re.search(r"```toml\n(.*?)```", DOCS, re.DOTALL)[1])["project"]
        ((group, points),) = project["entry-points"].items()
        (info := site / "my_package-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-package\nVersion: 1.0\n")
        lines = "".join(f"{name} = {target}\n" for name, target in points.items())
        (info / "entry_points.txt").write_text(f"[{group}]\n{lines}")
        (site / "my_package.py").write_text(source)
        monkeypatch.syspath_prepend(site)

    yield install
    sys.modules.pop("my_package", None)


def test_the_plug_in_of_the_docs_works(install, anywhere):
    source = re.search(r"```python\n(.*?)```", DOCS, re.DOTALL)[1]
    assert len(source.splitlines()) <= 20
    install(source)
    bench = anywhere("raw", 6)
    content = bench.generate()
    assert (bench.count(), bench.read(2, 3), bench.lane.bytes_read) == (6, [3], 3 * 1024)
    bench.put(content[:-1])
    with pytest.raises(DatasetError):
        bench.read()


@pytest.mark.parametrize(
    ("source", "problem"),
    [("import no_such_module", "failed to load.*no_such_module"), ("Raw = 1", "not a subclass")],
)
def test_a_broken_plug_in_is_named(install, local, source, problem):
    install(source)
    with pytest.raises(ConfigError, match=f"my_package:Raw.*{problem}"):
        local("raw")


def test_an_unknown_format_gets_the_nearest(local):
    with pytest.raises(ConfigError, match="Did you mean tfrecord"):
        local("tfrecords")


@pytest.mark.parametrize(
    ("name", "dataset", "problem"),
    [
        ("npy", {"compression": "gzip"}, "no gzip compression"),
        ("hdf5", {"compression": "xz"}, "none or gzip or lzf"),
        ("csv", {"compression": "gzip", "compression_level": 12}, "no level 12"),
        ("jpeg", {"samples": 2}, "holds one image"),
        ("jpeg", {"record_dims": [70_000, 1]}, "too large"),
        ("png", {"record_dims": [4, 4, 9]}, "cannot have the shape"),
        ("hdf5", {"hdf5": {"chunk_dims": [4, 4]}}, "chunk_dims has 2 dimensions"),
        ("hdf5", {"hdf5": {"max_shape": [4, 4]}}, "max_shape is smaller"),
        ("hdf5", {"record_dims": [5, 4], "hdf5": {"num_dset_per_record": 2}}, "num_dset_per"),
    ],
)
def test_settings_that_a_format_cannot_honour_are_refused(local, name, dataset, problem):
    with pytest.raises(ConfigError, match=problem):
        local(name, **dataset)


def test_a_format_loads_only_what_it_needs():
    script = (
        "import sys; from raydlio.formats.registry import format_class;"
        "[format_class(name) for name in ('npz', 'tfrecord', 'jpeg', 'png', 'csv')];"
        "print(*sorted({'h5py', 'pyarrow', 'PIL', 'pydantic'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"
