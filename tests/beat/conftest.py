import pytest

from tests.beat.world import World

STORES = ["embedded_url", "redis_url", "postgres_url"]


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    yield world
    world.close()


@pytest.fixture(params=STORES)
def store_url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def heard():
    """Collects what a signal is sent with: `calls = heard(signal)`."""
    connected = []

    def listen(signal):
        calls = []
        connected.append((signal, signal.connect(lambda **facts: calls.append(facts))))
        return calls

    yield listen
    for signal, receiver in connected:
        signal.disconnect(receiver)
