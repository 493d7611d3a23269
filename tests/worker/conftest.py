from pathlib import Path

import pytest


@pytest.fixture
def shop(project):
    """Gives the module `shop`, set up for a broker. Results go to a file unless a backend is named."""

    def open_shop(broker=None, backend=None, extra="", **settings):
        source = (Path(__file__).parent / "shop.py").read_text()
        project.write("shop.py", source)
        project.write("extra.py", extra)
        if broker:
            project.env["BACKBEAT_BROKER_URL"] = broker
            project.env["BACKBEAT_RESULT_BACKEND"] = backend or f"sqlite:///{project.path}/results.db"
        project.env |= {f"BACKBEAT_{name.upper()}": value for name, value in settings.items()}
        return project.load("shop")

    return open_shop
