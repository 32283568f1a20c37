import pytest

from tests.collective.worlds import World


@pytest.fixture
def make_world():
    worlds = []

    def make(*args, **kwargs):
        worlds.append(World(*args, **kwargs))
        return worlds[-1]

    yield make
    for world in worlds:
        world.close()
