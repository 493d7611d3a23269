import contextlib
import uuid

import pytest

from tests.conftest import create_or_skip
from tests.fleet.rig import Fleet
from tests.support.servers import PostgreSQL, RabbitMQ, Redis


@pytest.fixture(scope="session")
def make_fleet(shared_server, tmp_path_factory):
    """`with make_fleet("amqp", "redis") as fleet`: a project on servers that nothing else uses."""

    @contextlib.contextmanager
    def make(broker, backend):
        path = tmp_path_factory.mktemp("fleet")
        with contextlib.ExitStack() as stack:
            openers = {
                "redis": lambda: stack.enter_context(create_or_skip(Redis)).url,
                "amqp": lambda: stack.enter_context(shared_server(RabbitMQ).virtual_host()),
                "postgres": lambda: stack.enter_context(shared_server(PostgreSQL).database()),
                "embedded": lambda: f"sqlite:///{path / 'shop.db'}",
                "rpc": lambda: "rpc://",
                None: lambda: None,
            }
            urls = {kind: openers[kind]() for kind in {broker, backend}}
            yield stack.enter_context(contextlib.closing(Fleet(path, urls[broker], urls[backend])))

    return make


@pytest.fixture
def book():
    """A name that no other test's notes or gate has."""
    return uuid.uuid4().hex
