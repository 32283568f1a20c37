"""Settings for the whole suite: nothing may call home, and no test sees the user's own cluster."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.cluster import ray_cluster
from tests.support.command import Running
from tests.support.quick import SERVICES, QuickTier

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("long", max_examples=5000, deadline=None, database=None)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=10)
settings.load_profile("seeded")

USERS_OWN = (
    "RAY_",
    "AWS_",
    "S3_",
    "S3DLIO_",
    "AZURE_",
    "GOOGLE_",
    "DLIO_",
    "RAYDLIO_",
    "XDG_STATE",
    *("OMPI_MCA_", "PRTE_MCA_", "HYDRA_", "I_MPI_", "SLURM_", "PBS_", "LSB_", "PE_HOSTFILE"),
)
LONGEST_FIRST = (
    *("test_images.py", "test_ray_jobs.py"),
    *("test_conformance.py", "test_rays_versions.py", "test_autoscaling_cluster.py", "test_ssh.py"),
    *("test_suite.py", "test_stateful.py", "test_streams.py"),
)
"""Files that take over a minute. Started late, one would keep a single worker busy at the end."""
# Or a call with no connection would start a default cluster, which later tests would then use.
# Ray reads this as it is imported, which may be before any fixture.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="under a minute: no Ray and no service")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    is_worker = hasattr(config, "workerinput")
    if config.option.quick and config.option.numprocesses is None and not is_worker:
        config.option.numprocesses = 3


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Whole files move. Those that need no service come last, and are short enough to fill gaps."""
    with_services = {item.path for item in items if SERVICES & set(item.fixturenames)}

    def turn(item):
        if item.path.name in LONGEST_FIRST:
            return LONGEST_FIRST.index(item.path.name)
        return len(LONGEST_FIRST) + (
            item.path not in with_services and "e2e" not in item.path.parts
        )

    items.sort(key=turn)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files of the most tests.
    with contextlib.suppress(PermissionError):  # Under `nice`, results would warn of it.
        os.setpriority(os.PRIO_PROCESS, 0, min(0, os.getpriority(os.PRIO_PROCESS, 0)))
    if config.option.quick:
        settings.load_profile("quick")
        config.pluginmanager.register(QuickTier())


@pytest.fixture(scope="session", autouse=True)
def no_call_home():
    # Short, since the paths of Ray's sockets may have only 107 bytes.
    home = tempfile.mkdtemp(prefix="rdt", dir="/tmp")
    # Without this file, the head of a Ray cluster asks the cloud metadata addresses.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(USERS_OWN)]:
            patch.delenv(name)
        patch.setenv("HOME", home)
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("RAY_ENABLE_AUTO_CONNECT", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_USAGE_STATS_REPORT_URL", "http://127.0.0.1:9/")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_GCE_CHECK", "true")
        yield
    shutil.rmtree(home, ignore_errors=True)


@pytest.fixture(scope="session")
def fixtures():
    """Files that other tools wrote, kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "fixtures"
    if not folder.is_dir():
        pytest.skip("the files written by other tools are not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def shared_cluster(no_call_home):
    with ray_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, monkeypatch, tmp_path):
    """Makes the Python API and the command use the shared nodes h1, h2 and h3."""
    for name, value in shared_cluster.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    return shared_cluster


@pytest.fixture
def start(tmp_path):
    """Starts the command in the background, in the test's folder."""
    started = []

    def start(*words, **settings):
        started.append(Running(words, tmp_path, **settings))
        return started[-1]

    yield start
    for running in started:
        running.process.kill()


@pytest.fixture
def raydlio_cli(start):
    """Runs the command to its end, in the test's folder."""
    return lambda *words, **settings: start(*words, **settings).finish()
