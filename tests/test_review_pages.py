"""The report and the panel, in a real browser where there is one."""

import contextlib
import re
import secrets
import shutil
import socket
import string
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import psutil
import pytest
from PIL import Image
from reviewing import CLASSES, FakeFindings, Project, enter_answers, make_table, read_rows
from test_lab import is_listening

import banditlib as bl
from banditlib.audit import page, reasons
from banditlib.audit.loading import from_memory
from banditlib.audit.review import Review
from banditlib.audit.spreadsheet import unescape_cell

PHONE = {"width": 375, "height": 667}


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def photos(tmp_path):
    for number in range(6):
        (directory := tmp_path / "photos" / ("dark", "light")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (1600, 1200), 40 * number).save(directory / f"a&b {number}.jpg")
    return Review(bl.load_dataset(tmp_path / "photos"), tmp_path / "out")


def test_a_rows_reason_is_the_deciding_column_wherever_it_stands():
    rng, truth = np.random.default_rng(0), np.arange(400) % 2
    frame = pd.DataFrame(rng.normal(size=(400, 20))).add_prefix("noise ")
    frame["weight"], frame["colour"] = 100 * truth + np.arange(400) // 2 % 9, np.array(["red", "blue"])[truth]
    data = from_memory(frame).with_labels([1, *truth[1:]])
    findings = FakeFindings(Review(data), flagged=np.arange(400) == 0)
    assert reasons.find_discriminative_values(findings, 0, [1, 0], 2) == [
        ["weight", "102 to 106", "2 to 6"],
        ["colour", "0% have it", "100% have it"],
    ]


def test_neighbours_come_from_both_classes_and_are_not_suspects():
    data = from_memory(np.array([[0], [1], [2], [3], [9], [8], [7]])).with_labels(list("baaabbb"))
    findings = FakeFindings(Review(data), flagged=np.arange(7) < 2)
    assert [reasons.find_nearest_members(findings, 0, label) for label in (0, 1)] == [[2, 3], [6, 5]]


def test_unlabelled_rows_and_spot_checks_are_listed_as_such(tmp_path):
    project = Project(
        tmp_path, make_table().assign(label=lambda frame: frame["label"].mask(frame.index == 4))
    )
    review = project.open_review()
    findings = FakeFindings(review, flagged=np.arange(30) < 1)
    findings.spot_check[1], findings.conflicts, review.command = (
        True,
        [np.array([2, 3])],
        "banditlib audit a.csv",
    )
    review.write(findings)
    rows = [(row["row"], row["listed as"]) for row in read_rows(project.suspects)]
    assert rows == [("2", "suspect"), ("3", "spot check"), ("6", "no label")]
    report = (project.out / "report.html").read_text("utf-8")
    for expected in (
        "No label, looks like <b>=1+1",
        "spot check, drawn",
        "audit a.csv",
        "audit.ipynb",
        "<li>row 4",
    ):
        assert expected in report
    assert "href" not in report  # JupyterLab's viewer sends every link to its server
    review.answers.record({4: 2})
    assert project.get_answers() == {4: "plain"}


def test_a_real_audit_suggests_another_class_only_for_suspects(tmp_path):
    frame = make_table(90)
    bl.Audit(bl.load_dataset(frame.assign(label=frame["label"].mask(frame.index == 5))), tmp_path).run()
    rows = read_rows(tmp_path / "corrected_labels.csv")
    assert [unescape_cell(row["suggested"]) for row in rows] == CLASSES * 30
    assert "This row has" in (tmp_path / "report.html").read_text("utf-8")


def test_the_report_fits_a_phone_with_a_hundred_long_names_that_stay_text(browser, tmp_path):
    names = [f"<img src=x onerror=alert(1)>_{'very_long_' * 6}{number}" for number in range(100)]
    frame = pd.DataFrame({"<b>x": np.arange(400) % 100 + 0.5, "label": names * 4})
    project = Project(
        tmp_path, frame.assign(text=[f"<script>alert({k})</script> {'a b c ' * 200}" for k in range(400)])
    )
    project.run_audit()
    tab = browser.new_page(viewport=PHONE)
    tab.goto((project.out / "report.html").as_uri())
    assert tab.locator("img, script").count() == 0
    assert tab.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    head = tab.locator(".bl-head").first
    assert names[0] in head.inner_text() and tab.locator(".bl-text").first.inner_text().startswith("<script>")
    assert head.bounding_box()["y"] + head.bounding_box()["height"] < PHONE["height"]
    assert tab.locator(".bl-text").first.evaluate("text => text.scrollHeight === text.clientHeight")
    tab.get_by_text("Which classes are confused").click()
    assert tab.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_a_photograph_can_be_enlarged(browser, photos):
    photos.write(FakeFindings(photos))
    tab = browser.new_page(viewport={"width": 1280, "height": 900})
    tab.goto((photos.out / "report.html").as_uri())
    image = tab.get_by_alt_text("dark/a&b 0.jpg").first
    assert image.bounding_box()["width"] < 300
    image.click()
    assert image.bounding_box()["width"] >= image.evaluate("image => image.naturalWidth") == 1000


def send_action(panel, action, value=None):
    panel.handle_action(action, panel.screen["number"], value)


@pytest.fixture
def project(tmp_path):
    (project := Project(tmp_path)).run_audit()
    return project


def open_panel(project):
    review = project.open_review()
    return review.make_panel(FakeFindings(review))


def test_the_panel_saves_at_once_skips_without_erasing_and_undoes(project):
    panel = open_panel(project)
    for _ in range(2):  # a repeated message
        panel.handle_action("answer", 1, 2)
    for action, value, expected in [
        ("answer", 0, {0: 2, 1: 0}),
        ("move", -1, {0: 2, 1: 0}),
        ("skip", None, {0: 2, 1: 0}),
        ("skip", None, {0: 2, 1: 0, 2: None}),
        ("undo", None, {0: 2, 1: 0}),
        ("undo", None, {0: 2, 1: 0}),
        ("undo", None, {0: 2}),
    ]:
        send_action(panel, action, value)
        assert project.open_review().answers.current() == (expected, 0)
    screen = open_panel(project).screen
    assert (
        screen["earlier"] == [[0, "row 2 (3779b1z): You answered 'plain'."]] and "row 3 (" in screen["card"]
    )


@pytest.mark.parametrize(("action", "value"), [("answer", 0), ("skip", None)])
def test_the_panel_shows_a_spreadsheets_answer_before_it_acts_and_undo_restores_it(project, action, value):
    panel = open_panel(project)
    enter_answers(project.suspects, {0: "plain"})
    send_action(panel, action, value)
    assert (
        "Nothing was saved" in panel.screen["warning"] and panel.screen["remark"] == "You answered 'plain'."
    )
    send_action(panel, action, value)
    assert project.open_review().get_checked() == {0: 2 if action == "skip" else 0}
    send_action(panel, "undo")
    assert project.get_answers() == {0: "plain"}


def test_undo_restores_a_conflict(project):
    project.open_review().answers.record({7: 0}, "panel")
    enter_answers(project.suspects, {7: "plain"})
    panel = open_panel(project)
    remark = panel.screen["remark"]
    send_action(panel, "answer", 1)
    assert project.open_review().get_checked() == {7: 1}
    send_action(panel, "undo")
    assert project.open_review().answers.get_state().conflicts == {7: remark} and "and 'plain'" in remark


def test_the_panel_reports_an_unreadable_spreadsheet(project):
    panel = open_panel(project)
    enter_answers(project.suspects, {5: "plian"})
    send_action(panel, "answer", 0)
    assert "did you mean 'plain'" in panel.screen["warning"] and "saved: 1" in panel.screen["status"]


def test_the_panel_stays_on_its_example_if_an_answer_cannot_be_saved(photos):
    panel = photos.make_panel(FakeFindings(photos))
    card = panel.screen["card"]
    shutil.rmtree(photos.out)
    send_action(panel, "answer", 1)
    assert "could not be saved" in panel.screen["warning"] and panel.screen["card"] == card


def test_a_missing_image_is_not_replaced_by_another(photos):
    (photos.data.path / photos.data.ids[0]).unlink()
    card = page.render_cards(FakeFindings(photos), [0], {}).markup
    assert re.search(r'</div>\s*<p class="bl-missing">', card) and "dark/a&amp;b 0.jpg" in card


@pytest.fixture
def jupyterlab(tmp_path):
    """The address of a server for `tmp_path`, with none of the user's settings."""
    pytest.importorskip("jupyterlab")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
            patch.setenv(name, str(tmp_path / ".jupyter"))
        options = [f"--port={port}", f"--IdentityProvider.token={token}", "--LabApp.news_url=None"]
        options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
        options += ["--LabApp.extension_manager=readonly", "--ip=127.0.0.1", "--no-browser", "--allow-root"]
        server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path)
    while server.poll() is None and not is_listening(port):
        time.sleep(0.1)
    yield f"http://127.0.0.1:{port}/lab/tree/panel.ipynb?token={token}"
    # The server can hang if it is terminated while a kernel restarts.
    for process in [parent := psutil.Process(server.pid), *parent.children()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    server.wait()


def test_the_panel_in_jupyterlab(browser, jupyterlab, tmp_path):
    characters = f"{string.ascii_lowercase} {string.digits}"
    project = Project(tmp_path, make_table(classes=["count", characters, "rows"]))
    project.run_audit()
    code = f"""import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})
from reviewing import *
review = Review(bl.load_dataset("data.csv"), "out")
review.make_panel(FakeFindings(review))"""
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=metadata)
    nbformat.write(notebook, tmp_path / "panel.ipynb")
    tab = browser.new_page(viewport={"width": 1200, "height": 900})
    tab.set_default_timeout(90_000)
    tab.goto(jupyterlab)
    tab.get_by_text("| Idle").wait_for()
    tab.locator(".jp-Cell .cm-content").click()
    tab.keyboard.press("Control+Enter")

    def wait_for_text(text, state="[data-ready]"):
        tab.locator(f".bl-panel{state}").filter(has_text=text).wait_for()

    wait_for_text("row 2 (")
    tab.get_by_role("button", name="Keep the label").dblclick(delay=60)
    wait_for_text("Example 2 of 30. Answers saved: 1.")
    for count, text in enumerate([characters, "coun", "ro"], 2):
        tab.keyboard.type(f"l{text}\n")
        wait_for_text(f"Answers saved: {count}.")
    tab.keyboard.type(f"l{string.ascii_uppercase}\n")  # a prefix, in another case
    wait_for_text("Answers saved: 5.")
    tab.keyboard.type("lkscu\n")
    wait_for_text("does not identify one class")
    tab.get_by_label("Another class").fill("")
    tab.keyboard.press("Escape")
    tab.keyboard.type("cksu")  # without waiting for the replies
    wait_for_text("Example 8 of 30. Answers saved: 7.")
    expected = {0: 0, 1: 0, 2: 1, 3: 2, 4: 0, 5: 1, 6: 1}  # the classes are sorted
    assert project.open_review().answers.current() == (expected, 0)
    enter_answers(project.suspects, {7: "rows"})
    tab.keyboard.type("k")
    wait_for_text("Nothing was saved")
    tab.screenshot(path=tmp_path / "panel.png")
    tab.keyboard.type("s")
    wait_for_text("Example 9 of")
    assert project.open_review().get_checked() == expected | {7: 2}
    tab.get_by_text("Earlier answers").click()
    tab.get_by_role("button", name="row 2 (").click()
    wait_for_text("Example 1 of")
    assert tab.locator(".jp-CodeCell").count() == tab.locator(".jp-Cell").count() == 1  # no shortcut fired
    tab.get_by_title("Restart the kernel", exact=True).first.click()
    tab.locator(".jp-Dialog .jp-mod-accept").click()
    wait_for_text("disconnected from its kernel", "[data-stalled]")
    tab.screenshot(path=tmp_path / "disconnected.png")
    tab.close()
