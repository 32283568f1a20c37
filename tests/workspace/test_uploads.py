"""The parts of a killed job's upload are aborted, and nobody else's are."""

import pytest

from raydlio.storage.registry import open_storage
from tests.support import jobs

KEY = "global_epoch1_step1/zero_pp_rank_0_mp_rank_0_optim_states.pt"


@pytest.mark.parametrize("verb", [jobs.clean, jobs.checkpoint])
def test_the_next_job_aborts_a_killed_ones_upload(s3_server, monkeypatch, tmp_path, verb):
    for name, value in (s3_server.env | {"S3DLIO_MULTIPART_PART_SIZE_MB": "5"}).items():
        monkeypatch.setenv(name, value)
    storage = open_storage(root := f"s3://{(bucket := s3_server.new_bucket())}/data")
    s3_server.request("POST", f"{bucket}/data/global_epoch1_step1/mine.tar", query="uploads=")
    jobs.Stopped(root, (2, KEY), jobs.checkpoint, root, tmp_path).kill()
    assert {upload.key for upload in storage.uploads()} == {KEY, "global_epoch1_step1/mine.tar"}
    with jobs.without_ray():
        verb(root, tmp_path)
    assert [upload.key for upload in storage.uploads()] == ["global_epoch1_step1/mine.tar"]
