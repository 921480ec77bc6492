"""Each page's Python blocks run in order, in one namespace, in an empty directory, without any data set."""

import re
import runpy
import sys
import textwrap
import types
from pathlib import Path

import pytest
import torch

import banditlib as bl

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(PAGES[page])], ids=lambda p: p.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BANDITLIB_DATA", raising=False)
    script = types.ModuleType("__main__")
    if page.name == "README.md":  # its loop leaves these to the reader
        script.model = torch.nn.Linear(3, 3)
        script.optimizer = torch.optim.SGD(script.model.parameters(), 0.1)
        script.dataset = [(torch.eye(3)[k % 3], k % 3) for k in range(256)]
    monkeypatch.setitem(sys.modules, "__main__", script)
    for block in BLOCK.finditer(PAGES[page]):
        blank_lines = "\n" * PAGES[page].count("\n", 0, block.start(2))  # a traceback shows the page's line
        exec(compile(blank_lines + textwrap.dedent(block[2]), str(page), "exec"), vars(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_files_have_existing_targets(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", BLOCK.sub("", PAGES[page]))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_is_current_and_has_every_public_name():
    reference = PAGES[ROOT / "docs/api.md"]
    assert runpy.run_path(ROOT / "docs/make_reference.py")["render_reference"]() == reference
    assert [name for name in bl.__all__ if f"### `banditlib.{name}`" not in reference] == []
