"""report.html, in a real browser that has no network."""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

from simulation.job import HELP
from support.command import final_in
from support.tuning_log import HOSTILE, LOG, report_of

QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("no chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@contextlib.contextmanager
def opened(browser, path, **options):
    """The page, which must ask for nothing and complain of nothing."""
    with browser.new_context(
        offline=True, permissions=["clipboard-read", "clipboard-write"], **options
    ) as context:
        page, events = context.new_page(), []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda happening: events.append(happening))
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request))
        page.goto(path.as_uri())
        yield page
        assert events == []


def test_a_run_ends_with_a_page_whose_answer_comes_first(browser, tuned):
    with opened(browser, tuned.run / "report.html") as page:
        answer = page.locator("section").first
        answer.get_by_role("button", name="Copy").first.click()

        assert "+10.5% decode 95% interval" in " ".join(answer.inner_text().split())
        assert page.evaluate("navigator.clipboard.readText()").endswith(
            " ".join(final_in(tuned.run)["command"])
        )
        assert page.locator("figcaption").all_inner_texts() == [
            "Speed against VRAM",
            "Decode against prefill",
        ]
        assert "of 12288 MiB" in page.inner_text("body")


def test_a_regression_is_the_headline(tuned):
    tuned.upgrade(speed_up=150)
    now = tuned.retune(expect=3)["finals"][0]["avg_tps"]

    assert f"Regressed: {now:.1f} tok/s" in (tuned.run / "report.html").read_text()


def test_history_and_the_reason_for_each_failure_are_shown(browser, tuned):
    tuned.upgrade(help=HELP, faults={"crashes_at_load": "ngram-mod"})
    tuned.retune()
    with opened(browser, tuned.run / "report.html") as page:
        assert "Speed across builds" in page.locator("figcaption").all_inner_texts()
        assert "GGML_ASSERT(n_layer > 0)" in page.locator(".reason").inner_text()


@pytest.mark.parametrize(("width", "scheme"), [(360, "dark"), (1280, "light")])
def test_a_bare_log_beside_a_run(browser, tuned, tmp_path, width, scheme):
    path = report_of(tmp_path, LOG, tuned.run)
    with opened(
        browser, path, viewport={"width": width, "height": 800}, color_scheme=scheme
    ) as page:
        table = page.locator(".trials").first

        def column(number):
            return table.locator(f"tbody td:nth-child({number})").all_inner_texts()

        assert column(4) == ["tie", "tie", "-85.6%", "tie", "tie"]
        table.get_by_role("button", name="Decode").click()
        assert column(2) == ["FINAL", "no mmap", "small", "large", "rows"]
        table.get_by_role("button", name="Decode").click()
        assert column(2)[0] == "rows"
        assert (
            page.locator("section", has_text="Models side by side").locator("tbody tr").count() == 3
        )
        assert HOSTILE in page.locator("h2").nth(1).inner_text()
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_points_are_labelled_and_the_front_offers_trials_to_pick(browser, tmp_path):
    log = [
        {"label": label, "avg_tps": tps, "vram_total": mib, "vram": [{"gpu": 0, "used": mib}]}
        for label, tps, mib in [("a", 50, 9000), ("b", 40, 9500), ("c", 45, 7000), ("d", 30, 6990)]
    ]
    with opened(browser, report_of(tmp_path, log)) as page:
        assert sorted(page.locator("text.point").all_text_contents()) == ["1", "2", "3", "4"]
        assert page.locator(".front td.label").all_inner_texts() == ["a", "c"]
