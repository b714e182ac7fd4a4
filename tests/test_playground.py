import json
import re
from statistics import fmean

import pytest
from helpers import random_model

from odistill import grade, playground


@pytest.fixture
def pair():
    return {role: random_model(seed=seed, initializer_range=0.25) for seed, role in enumerate(["teacher", "student"])}


def view_data(panel):
    return json.loads(re.search(r'class="od-data">(.*?)</script>', panel.view.outputs[0]["data"]["text/html"])[1])


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_the_status_and_the_view_give_one_mean(pair, beta):
    panel = playground(**pair, prompt="Hi", answer="Hello")
    panel.beta.value = beta
    panel.buttons["Teach"].click()
    data = view_data(panel)
    told = [float(number) for number in re.findall(r"\d+\.\d+", panel.status.value)]
    assert told == pytest.approx([fmean(frame["byBeta"][data["stop"]]) for frame in data["frames"]], abs=0.0051)
    assert data["betas"][data["stop"]] == beta and told[0] > 0.1


def test_moving_beta_redraws_every_reading_and_keeps_them(pair):
    panel = playground(**pair, prompt="Hi", answer="Hello")
    panel.buttons["Teach"].click()
    panel.beta.value = 0.3
    data = view_data(panel)
    assert data["betas"][data["stop"]] == 0.3 and "went from" not in panel.status.value
    expected = grade("Hi", "Hello", **pair, beta=0.3).divergence
    assert panel.traces["untaught"].divergence == pytest.approx(expected, rel=1e-4)
    panel.buttons["Teach"].click()
    assert list(panel.traces) == ["untaught", "after 1 update", "after 2 updates"]
