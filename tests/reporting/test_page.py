import functools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import offline_rl
from offline_rl.reporting import charts
from offline_rl.reporting.dataset_sections import _Sample
from tests.envs import Spaces
from tests.helpers import ROOT, cli_json, refused
from tests.learners import tiny

DEMOS = ROOT / "datasets/pendulum-noisy.parquet"
HOSTILE = '<img src=x onerror="document.title=1">$\\x$' + "W" * 80
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    for name, seed, lr in (("a0", 0, 1e-3), ("a1", 1, 1e-3), (HOSTILE, 0, 2e-3)):
        options = tiny("ppo", report_interval=16, evaluation_interval=16, lr=lr)
        offline_rl.train("ppo", env="Pendulum-v1", demos=DEMOS, steps=48, seed=seed, out=folder / name, options=options)
    space = Dict({HOSTILE: Discrete(3), "camera": Box(0, 255, (2, 16, 16), np.uint8)})
    offline_rl.record(functools.partial(Spaces, space, Box(1, 1, (1,))), episodes=2, out=folder / "odd.parquet")
    result = cli_json("report", folder, folder / "odd.parquet", "--out", folder / "report.html")
    assert (result["runs"], result["datasets"]) == (3, 1)
    return folder / "report.html"


@pytest.mark.skipif(not BROWSER, reason="no Chromium is installed")
def test_the_page_in_a_browser_at_desktop_and_phone_width(page):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        for width in (1280, 360):
            tab, requests, complaints = browser.new_page(viewport={"width": width, "height": 800}), [], []
            tab.on("request", lambda request, seen=requests: seen.append(request.url))
            tab.on("console", lambda message, seen=complaints: seen.append(message.text))
            tab.goto(page.as_uri())
            assert [url for url in requests if not url.startswith("data:")] == [page.as_uri()] and not complaints
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
            assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0 && image.width >= 150)")
            assert tab.locator("script, [onerror]").count() == 0

            titles = tab.locator("figcaption").all_inner_texts()
            assert {"Evaluated return", "Imitation weight", "policy_loss", "Returns", "Lengths"} <= set(titles)
            assert {"actions[0]", f"obs.{HOSTILE}", "obs.camera, at a random step"} <= set(titles)
            assert tab.get_by_text("bands span them").count() == 2
            hostile, seeds = tab.locator(".legend li").all_inner_texts()
            assert hostile.endswith(f"{HOSTILE} (lr=0.002)") and seeds == "a0, a1 (lr=0.001)"
            caption = f"The dashed line is the demonstrations' mean return, {offline_rl.load(DEMOS).return_mean:.1f}."
            assert tab.locator("figure .note").first.inner_text() == caption
            assert tab.locator("#part-1 table").last.locator("td").all_inner_texts() == ["lr", "0.002", "0.001"]
        browser.close()


def test_text_from_users_is_escaped(page):
    assert "<img src=x" not in page.read_text() and "&lt;img src=x" in page.read_text()


def test_a_band_spans_the_runs_that_reach_each_step():
    steps, low, mean, high = charts.band([np.array([[0, 0], [10, 4], [20, 8.0]]), np.array([[0, 2], [5, 6.0]])])
    assert np.stack([steps, low, mean, high]).tolist() == [[0, 5, 10, 20], [0, 2, 4, 8], [1, 4, 4, 8], [2, 6, 4, 8]]


def test_the_sample_of_a_stream_is_even():
    sample = _Sample(1000)
    for start, size in ((0, 100), (100, 8900), (9000, 1000)):
        sample.add(np.arange(start, start + size))
    assert np.histogram(sample.parts[0], 5, (0, 10_000))[0] == pytest.approx([200] * 5, abs=40)


def test_a_report_on_data_without_rewards_needs_no_torch():
    Path("log.csv").write_text("episode,x,action\n0,1.5,0\n0,2.5,1\n")
    script = "import offline_rl, sys; offline_rl.report('log.csv', 'a.html', columns={'obs': 'x'}); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "Lengths" in Path("a.html").read_text() and "Returns" not in Path("a.html").read_text()
    assert "--overwrite" in refused("report", "log.csv", "--out", "a.html")
    assert "in .html" in refused("report", "log.csv", "--out", "log.csv", "--overwrite")
    assert "nothing" in refused("report", "nothing", "--out", "b.html")
