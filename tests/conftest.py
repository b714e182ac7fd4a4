"""A real signal stops all later runs in the same script, and pytest is one script."""

import pytest

from odistill.stopping import forget_press


@pytest.fixture(autouse=True)
def no_press_outlives_its_test():
    yield
    forget_press()
