"""`report.html`, opened from disk in Chromium."""

import shutil
from dataclasses import replace

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

import torch_ope
from torch_ope import InputError
from torch_ope.demo import RUN
from torch_ope.results import CrossCheck

NAME = '</td><script>document.title="run"</script><img src=x> {{ 7*7 }} &amp; naïve'


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("It needs chromium and chromedriver.")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--no-proxy-server"):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as found:
        yield found


@pytest.fixture(scope="module")
def results(cartpole_log):
    files = [RUN / f"rl_model_{step}_steps.zip" for step in (4096, 2048, 6144, 10240)]
    found = torch_ope.evaluate(cartpole_log, files, features="agent", stochastic=True)
    lost = {"value": None, "interval": None, "p_best": None, "trust": "unsupported"}
    first = replace(found[0], name=NAME, reasons=(f"it needs rows with {NAME}",), **lost)
    return replace(found, policies=(first, *found.policies[1:]), log=replace(found.log, source=NAME))


def opened(browser, results, folder, width=1200):
    """The page is moved, so that it has no file beside it to lean on."""
    torch_ope.save_results(results, folder / "out")
    browser.set_window_size(width, 900)
    browser.get((folder / "out" / "report.html").rename(folder / "alone.html").as_uri())


def table(browser, title):
    """Each row's cells by their columns' names, with the last cell's element as `bar`."""
    section = browser.find_element(By.XPATH, f"//section[starts-with(h2, '{title}')]")
    names = [cell.text for cell in section.find_elements(By.TAG_NAME, "th")]
    rows = [row.find_elements(By.TAG_NAME, "td") for row in section.find_elements(By.XPATH, ".//tbody/tr")]
    return [dict(zip(names, (cell.text for cell in row), strict=True), bar=row[-1]) for row in rows]


def test_the_ranking_shows_each_estimate_at_its_place_on_one_axis(browser, results, tmp_path):
    opened(browser, results, tmp_path)
    rows, ranked = table(browser, "Ranking"), [*results.ranked, results.logged]
    assert [(row["Policy"], row["Verdict"]) for row in rows] == [(p.name, p.trust) for p in ranked]
    assert rows[3]["Estimate"] == "-" and not rows[3]["bar"].find_elements(By.TAG_NAME, "circle")
    for row, policy in zip(rows[:3], ranked, strict=False):
        assert float(row["Estimate"]) == pytest.approx(policy.value, rel=1e-3)
        assert [float(end) for end in row["95% interval"].split(" to ")] == pytest.approx(
            policy.interval, 1e-3
        )
    a, b, c = (row["bar"].find_element(By.TAG_NAME, "circle").rect["x"] for row in rows[:3])
    share = (ranked[1].value - ranked[2].value) / (ranked[0].value - ranked[2].value)
    assert a > c + 50 and (b - c) / (a - c) == pytest.approx(share, abs=0.02)
    assert results.pick.name in browser.find_element(By.ID, "decision").text


def test_users_text_stays_text_and_nothing_is_fetched(browser, results, tmp_path):
    opened(browser, results, tmp_path)
    assert browser.title.endswith(NAME) and not browser.find_elements(By.CSS_SELECTOR, "script, img, link")
    assert table(browser, "Where each")[-1]["Findings"] == f"It needs rows with {NAME}."
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_a_narrow_window_scrolls_only_the_tables(browser, results, tmp_path):
    opened(browser, results, tmp_path, width=500)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_a_page_with_no_estimate_says_so(browser, results, tmp_path):
    opened(browser, replace(results, policies=results.policies[:1], covariance=((0.0,),)), tmp_path)
    assert "supports no estimate" in browser.find_element(By.ID, "decision").text


def test_someone_elses_page_beside_earlier_results_is_kept(results, tmp_path):
    torch_ope.save_results(results, tmp_path)
    (tmp_path / "report.html").write_text("<p>Mine")
    with pytest.raises(InputError, match=r"report\.html: it exists already"):
        torch_ope.save_results(results, tmp_path)
    assert (tmp_path / "report.html").read_text() == "<p>Mine"


def test_leads_cross_checks_and_subgroups_are_shown(browser, results, tmp_path):
    checks = {"wis": CrossCheck(41.0, (38.0, 44.0), 120.0, estimated_propensities=True)}
    checked = replace(results, policies=(*results.policies[:3], replace(results[3], cross_checks=checks)))
    opened(browser, replace(checked, subgroups={NAME: results}), tmp_path)

    leads = {row["Policy"]: row for row in table(browser, "Lead over the logging policy")}
    for policy in results.policies[1:]:
        row, lead = leads[policy.name], policy.value - results.logged.value
        assert float(row["Lead over logged"].split()[0]) == pytest.approx(lead, abs=0.01)
        zero, mark = (row["bar"].find_element(By.CSS_SELECTOR, name) for name in (".reference", "circle"))
        assert (mark.rect["x"] + mark.rect["width"] / 2 > zero.rect["x"]) == (lead > 0)
    assert "logging policy" in browser.find_element(By.ID, "decision").text

    headline, wis = table(browser, "Cross-checks")
    assert (headline["Policy"], wis["Estimator"]) == (results[3].name, "wis (estimated propensities)")
    assert (float(wis["Estimate"]), wis["Effective episodes"]) == (41, "120")
    assert [row["Group"] for row in table(browser, "Subgroups")] == 5 * [NAME]
    assert browser.find_element(By.TAG_NAME, "body").text.count(results.assumption) == 1
