"""The web page in a headless Chromium."""

import base64
import os
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from benchmarks.harness import serving
from groupwise.data.images import thumbnail
from groupwise.rundir import files
from tests.support.histories import changed_from, healthy_rows, write_run

pytestmark = pytest.mark.slow

TOKEN = "open-sesame"
HOSTILE = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
ODD_NAME = "a <b> #1 & 100%"
CONVERSATION = [{"role": "assistant", "content": "Call."}, {"role": "tool", "name": "search", "content": HOSTILE}]
PICTURE = base64.b64encode(thumbnail(Image.new("RGB", (30, 20)))).decode()
expect.set_options(timeout=20_000)


def samples(step):
    return [
        {
            "prompt": f"Prompt {at // 2} of step {step} {HOSTILE}",
            "completion": HOSTILE if at % 2 else "plain",
            "reward": at % 2,
            "rewards": {HOSTILE: at % 2},
            "advantage": 0.707 if at % 2 else -0.707,
        }
        | ({"messages": CONVERSATION, "ending": "turns", "images": [PICTURE]} if step == 39 else {})
        | ({"error": "Broke.", "extras": {"unit_tests": "passed, failed"}} if step == 39 else {})
        for at in range(4)
    ]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    good = write_run(root / "good", healthy_rows(40), settings={"sampling": {"group_size": 2}, "optimizer": {"lr": 1}})
    for step in (39, 40):
        files.write_rows(good.samples_file(step), samples(step))
    files.append_row(good.events_file, {"time": 0, "step": 1, "kind": "notice", "message": HOSTILE})
    files.write_rows(good.evals_file, [{"step": step, "reward": 0.5, "rewards/accuracy/mean": 0.5} for step in (0, 25)])
    rows = changed_from(healthy_rows(60), 41, {"frac_reward_zero_std": 1, f"rewards/{HOSTILE}/mean": 0})
    write_run(root / ODD_NAME, rows, settings={"optimizer": {"lr": 2}}, checkpoints=[25, 50])
    write_run(root / "growing", healthy_rows(10))
    write_run(root / "torn", []).status_file.write_text("{")
    quiet = ["--disable-quic", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with serving(root, token=TOKEN) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=quiet, chromium_sandbox=os.geteuid() != 0
        )
        yield root, url, browser


@pytest.fixture
def page(site):
    """Signed in. Afterwards it checks that nothing failed, ran from a model's text, or was fetched from elsewhere."""
    _, url, browser = site
    page = browser.new_page()
    problems, requests = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: line.type == "error" and "401" not in line.text and problems.append(line.text))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That token was refused")).to_be_visible()
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    yield page
    assert (problems, page.evaluate("window.ran"), page.locator("main script, main img:not([alt])").count()) == (
        [],
        None,
        0,
    )
    assert page.locator("#connection").inner_text() == ""
    assert all(each.startswith(url) for each in requests)
    page.close()


def test_list_shows_each_runs_verdict_and_filters(page):
    expect(page.locator("tbody tr")).to_have_count(4)
    expect(page.locator("tr", has_text="torn")).to_contain_text("unreadable")
    page.get_by_role("searchbox").fill("error")
    expect(page.locator("tbody tr")).to_contain_text([ODD_NAME])


def test_runs_page_is_led_by_the_verdict(page):
    page.get_by_role("link", name=ODD_NAME).click()
    expect(page.locator("h1")).to_have_text("Something is wrong")
    expect(page.locator(".finding").first).to_contain_text("--from-step 25")
    expect(page.locator("figure", has_text="Reward").first).to_contain_text(HOSTILE)


def test_completions_stand_side_by_side_as_text(page):
    page.get_by_role("link", name="good").click()
    expect(page.locator(".completion pre")).to_have_text([HOSTILE, "plain"])
    expect(page.locator(".advantage")).to_have_text(["advantage +0.707", "advantage -0.707"])
    left, right = (each.bounding_box() for each in page.locator(".completion").all())
    assert (left["y"] == right["y"], left["x"] < right["x"]) == (True, True)
    expect(page.locator("figure canvas")).to_have_count(12)
    page.get_by_label("Next group").click()
    expect(page.locator(".prompt")).to_contain_text("Prompt 1 of step 40")
    page.get_by_label("Step").fill("39")
    page.keyboard.press("Enter")
    expect(page.locator(".prompt")).to_contain_text("Prompt 0 of step 39")
    expect(page.locator(".prompt img")).to_have_js_property("naturalWidth", 30)
    episode = page.locator(".completion").first
    expect(episode.locator("pre")).to_have_text(["Call.", HOSTILE, "Broke."])
    expect(episode.locator("small")).to_contain_text(
        ["assistant", "search", "error", "unit_tests: passed, failed · out of turns"]
    )
    page.get_by_text("Events").click()
    expect(page.locator("td pre")).to_have_text(HOSTILE)


def test_charts_follow_a_live_run(page, site):
    page.get_by_role("link", name="growing").click()
    legend = page.locator("figure", has_text="Entropy").locator(".u-value").last
    expect(legend).to_have_text("1.35")
    files.append_row(site[0] / "growing" / "metrics.jsonl", healthy_rows(11)[-1] | {"entropy": 1.111})
    expect(legend).to_have_text("1.11")


def test_runs_are_compared(page):
    page.get_by_label("Compare good").check()
    page.get_by_label(f"Compare {ODD_NAME}").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("figure").first.locator(".u-label")).to_have_text(["step", "good", ODD_NAME])
    expect(page.locator("tr", has_text="optimizer.lr").locator("td")).to_have_text(["optimizer.lr", "1", "2"])
