"""raydlio's files and reads beside those of real torch.distributed.checkpoint, under FSDP2."""

import contextlib
import importlib.util

import pytest

from raydlio.kinds.checkpoint.archives import read_requests
from raydlio.kinds.checkpoint.settings import CheckpointSettings
from tests.support.real_dcp import real_dcp, write_config

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def assert_same_files(layout, folder):
    ours = {f.name: f.size_bytes for rank in range(layout.ranks) for f in layout.saved_by(rank)}
    theirs = {path.name: path.stat().st_size for path in folder.iterdir()}
    assert ours.pop(".metadata") == pytest.approx(theirs.pop(".metadata"), rel=0.05)
    assert ours == pytest.approx(theirs, abs=1024)  # One of AdamW's settings lists all names.


def assert_same_reads(layout, folder, done):
    buffer_bytes = (folder / ".metadata").stat().st_blksize
    for rank, each in enumerate(done):
        theirs = [read for read in each.reads if read[0] != ".metadata"]
        ours = [
            (file.name, offset, length)
            for file in layout.reads(rank, len(done))
            for offset, length, _ in read_requests(
                file.archives.tolist(), file.size_bytes, buffer_bytes
            )
        ]
        assert list(dict.fromkeys(r[0] for r in ours)) == list(dict.fromkeys(r[0] for r in theirs))
        assert len(ours) == pytest.approx(len(theirs), rel=0.05)
        assert sum(r[2] for r in ours) == pytest.approx(sum(r[2] for r in theirs), rel=0.02)
        large = [[r for r in reads if r[2] > buffer_bytes] for reads in (ours, theirs)]
        assert [r[::2] for r in large[0]] == [r[::2] for r in large[1]]
        assert [r[1] for r in large[0]] == pytest.approx([r[1] for r in large[1]], abs=1024)


def test_files_and_reads_are_those_of_dcp(tmp_path):
    config, saved = write_config(tmp_path, layers=1, hidden=128, vocabulary=1001), tmp_path / "c"
    with real_dcp(config, 3) as job:
        job.save(saved, 2)
        loads = [job.load(saved, ranks, traced=True) for ranks in (2, 3)]
    of_model = CheckpointSettings(model=str(config), layout="dcp", num_processes=2)
    like = CheckpointSettings(like=saved).completed(contextlib.ExitStack())
    for settings in (of_model, like):
        assert_same_files(settings.chosen_layout, saved)
        for done in loads:
            assert_same_reads(settings.chosen_layout, saved, done)


@pytest.mark.slow
def test_tensor_parallelism_and_replicas_are_as_in_dcp(tmp_path):
    config = write_config(tmp_path, layers=2, hidden=128, vocabulary=1001)
    with real_dcp(config, 4) as job:
        for tensor, shards, restores in ((2, 0, {4: 2, 2: 2, 3: 1}), (1, 2, {4: 1})):
            job.save(saved := tmp_path / f"{tensor}-{shards}", 4, tensor=tensor, shards=shards)
            keys = {"model.parallelism.tensor": tensor, "checkpoint.shard_group": shards}
            layout = CheckpointSettings(
                model=str(config), layout="dcp", num_processes=4, params=keys
            ).chosen_layout
            assert_same_files(layout, saved)
            for ranks, now in restores.items():
                done = job.load(saved, ranks, traced=True, tensor=now, shards=shards)
                assert_same_reads(layout, saved, done)
