"""Every verb that writes or removes, in any order, beside a user and jobs that hang or are killed.

After every step each of the user's bytes is intact. After a last `clean` they are all that is left.
For a longer search: `pytest tests/workspace/test_stateful.py --hypothesis-profile long`.
"""

import contextlib
import functools
import os
import random
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import raydlio
from raydlio.storage.registry import open_storage
from tests.support import jobs

kinds = st.sampled_from(list(jobs.DATASETS))
yes_or_no = st.booleans()


def verb(function, **choices):
    return st.builds(functools.partial, st.just(function), **choices)


VERBS = st.one_of(
    verb(jobs.datagen, kind=kinds, overwrite=yes_or_no),
    verb(jobs.train, kind=kinds),
    verb(jobs.checkpoint, saves=st.integers(0, 2)),
    verb(jobs.model_load, keep=yes_or_no),
    verb(jobs.kvcache),
    verb(jobs.suite, keep=yes_or_no, resume=yes_or_no),
    verb(jobs.clean),
)
FOLDERS = st.sampled_from(["", "", "", "/inner"])
# Names that the jobs write, with the sizes that they would give them where those are known.
NAMES = {
    "train/img_1_of_4.npy": 16512,
    "train/img_2_of_4.npy": 7,
    "train/img_1_of_4.csv": 5000,
    "train/img_3_of_4.tfrecord": 4150,
    "index/train/img_3_of_4.tfrecord.idx": 7,
    "raydlio-manifest.json": 300,
    "global_epoch1_step1/zero_pp_rank_0_mp_rank_0_optim_states.pt": 4096,
    "global_epoch1_step2/raydlio-checkpoint.json": 10,
    "global_epoch1_step1/mine.pt": 600,
    "model-00002-of-00006.safetensors": 9000,
    "model.safetensors.index.json": 80,
    "notes.txt": 5,
}
CHOICES = st.integers(0, 10**6)


class Machine(RuleBasedStateMachine):
    def __init__(self, root):
        super().__init__()
        self.root, self.storage = root, open_storage(root)
        self.results = tempfile.mkdtemp()
        self.users, self.stopped, self.random = {}, [], random.Random(0)
        self.first_names = {}
        self.put("README", b"mine")

    def put(self, key, content):
        self.storage.write(key, [content])
        self.users[key] = content

    def pick(self, choice):
        """Any file that a user would see."""
        keys = sorted(key for key in self.storage.list() if "/.raydlio/" not in f"/{key}")
        return keys[choice % len(keys)]

    @rule(verb=VERBS, folder=FOLDERS)
    def run(self, verb, folder):
        with contextlib.suppress(raydlio.UsageError, raydlio.RunError):
            verb(self.root + folder, self.results)

    @rule(verb=VERBS, folder=FOLDERS, steps=st.integers(1, 24))
    def start(self, verb, folder, steps):
        self.stopped.append(
            jobs.Stopped(self.root, (steps, ""), verb, self.root + folder, self.results)
        )

    @rule(choice=CHOICES, is_killed=yes_or_no)
    def end(self, choice, is_killed):
        if self.stopped:
            job = self.stopped.pop(choice % len(self.stopped))
            job.kill() if is_killed else job.go_on()

    @rule(name=st.sampled_from(list(NAMES)))
    def add(self, name):
        self.put(name, self.random.randbytes(NAMES[name]))

    @rule(choice=CHOICES, ending=st.sampled_from([".txt", ".pt", ".bin"]))
    def add_beside(self, choice, ending):
        self.put(os.path.join(os.path.dirname(self.pick(choice)), f"note{ending}"), b"a note")

    @rule(choice=CHOICES)
    def replace(self, choice):
        key = self.pick(choice)
        self.put(key, self.random.randbytes(self.storage.size(key)))

    @rule(choice=CHOICES, appends=yes_or_no)
    def edit(self, choice, appends):
        """The head stays. Such an edit is seen by its time, so not while a job writes there."""
        if not self.stopped and (content := self.storage.read_bytes(key := self.pick(choice))):
            self.put(key, content[: None if appends else -8] + self.random.randbytes(8))

    @rule(choice=CHOICES, other=CHOICES, is_onto_another=yes_or_no)
    def rename(self, choice, other, is_onto_another):
        key = self.pick(choice)
        new_key = self.pick(other) if is_onto_another else f"{key}.kept"
        content, name = self.storage.read_bytes(key), os.path.basename(new_key)
        first_name = self.first_names.setdefault(content, os.path.basename(key))
        # A file is raydlio's again under the name that it gave it. Indexes may be all alike.
        if new_key != key and name != first_name and not name.endswith((".idx", ".json")):
            self.put(new_key, content)
            self.storage.delete(key)
            self.users.pop(key, None)

    @invariant()
    def the_users_bytes_are_intact(self):
        for key, content in self.users.items():
            assert self.storage.read_bytes(key) == content, key

    def teardown(self):
        for job in self.stopped:
            job.kill()
        shutil.rmtree(self.results)
        raydlio.clean(self.root)
        self.the_users_bytes_are_intact()
        left = {key for key, _ in self.storage.walk()} - set(self.users)
        # DLIO writes the same index, so one that serves a file of the user's may be theirs.
        assert {key.replace("index/", "").removesuffix(".idx") for key in left} <= set(self.users)
        assert not list(self.storage.uploads())


@pytest.mark.timeout(0 if settings().max_examples > 100 else 240)
@pytest.mark.parametrize(
    ("place", "examples"),
    [
        ("folder", 8),
        ("s3", 3),
        pytest.param("folder", 20, marks=pytest.mark.slow),
        pytest.param("s3", 6, marks=pytest.mark.slow),
    ],
)
def test_no_order_of_jobs_loses_a_byte_or_leaves_one(
    place, examples, request, monkeypatch, tmp_path
):
    parent = str(tmp_path)
    if place == "s3":
        server = request.getfixturevalue("s3_server")
        for name, value in (server.env | {"S3DLIO_MULTIPART_PART_SIZE_MB": "5"}).items():
            monkeypatch.setenv(name, value)
        parent = f"s3://{server.new_bucket()}"
    limits = settings(
        max_examples=max(1, examples * settings().max_examples // 100),
        stateful_step_count=25,
        phases=[Phase.generate],  # Run folders have random names, so a failure does not shrink.
        suppress_health_check=list(HealthCheck),
    )
    with jobs.without_ray():
        run_state_machine_as_test(
            lambda: Machine(f"{parent}/{os.urandom(4).hex()}"), settings=limits
        )
