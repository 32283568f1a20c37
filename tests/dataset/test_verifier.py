import raydlio
from raydlio.dataset.names import Names
from raydlio.dataset.verifier import verify_files
from raydlio.rank.context import RankContext
from raydlio.storage.base import StorageOptions
from tests.support.jobs import without_ray
from tests.support.workloads import tiny, write_dataset


def test_a_file_that_cannot_be_read_is_listed_and_the_rest_are_still_checked(tmp_path):
    keys = list(Names.of(tiny(), "train").keys(range(24)))
    write_dataset(tiny(), tmp_path)
    for key in (keys[0], keys[-1]):
        (tmp_path / key).unlink()
    (tmp_path / keys[0]).symlink_to(tmp_path / keys[0])
    problems, _ = verify_files(
        RankContext(), tiny(), str(tmp_path), StorageOptions(), None, keys, 1
    )
    assert [problem.kind for problem in sorted(problems)] == ["unreadable", "missing"]


def test_two_whole_files_that_were_swapped_are_both_named(tmp_path):
    with without_ray():
        raydlio.datagen(tiny(), data_dir=tmp_path, num_processes=1)
        assert raydlio.verify(tiny(), data_dir=tmp_path, num_processes=2).ok
        one, other = sorted(tmp_path.glob("train/*"))[3:5]
        contents = one.read_bytes(), other.read_bytes()
        other.write_bytes(contents[0])
        one.write_bytes(contents[1])
        found = raydlio.verify(tiny(), data_dir=tmp_path, num_processes=2)
    assert [problem.file for problem in found.problems] == [str(one), str(other)]
    assert "is not what raydlio wrote" in found.problems[0].message
