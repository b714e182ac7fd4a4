"""The order of the tests, and the fixtures that they share."""

from shlex import split

import pytest

from odistill.stopping import forget_press


def pytest_collection_modifyitems(items):
    """The longest tests start first, or one worker would still be on them long after the other has finished."""
    longest = ("test_lesson_runs[lessons/10", "test_the_whole_path", "test_the_defaults_close", "test_lesson_runs")
    items.sort(key=lambda item: [*map(item.name.startswith, longest), True].index(True))


@pytest.fixture(autouse=True)
def no_press_outlives_its_test():
    """A real signal stops all later runs in the same script, and pytest is one script."""
    yield
    forget_press()


@pytest.fixture
def server(monkeypatch):
    from servers import Mock

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with Mock() as mock:
        yield mock


@pytest.fixture
def odistill(capsys):
    """Run a command in this process, and return what it printed."""
    from odistill.apps.commands import main

    def run(line, status=0):
        capsys.readouterr()
        try:
            found = main(split(line))
        except SystemExit as stop:
            found = stop.code
        printed = capsys.readouterr()
        assert found == status, printed
        return printed

    return run
