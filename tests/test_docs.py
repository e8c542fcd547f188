import re
import runpy
import shlex
from pathlib import Path

import pytest

import offline_rl
from tests.helpers import ROOT, cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EVERY_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@EVERY_PAGE
@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
def test_code_blocks_run(page, short_candidates):
    """With short runs, and one page's blocks in one folder."""
    Path("datasets").symlink_to(ROOT / "datasets")
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL):
        code = re.sub(r"(steps[= ])[0-9_]{4,}", r"\g<1>200", code)
        code = re.sub(r"fqe_updates=\d+", "fqe_updates=5", code)
        if language == "python":
            exec(code, {"__name__": page.stem})
            continue
        for line in code.splitlines():
            if line.startswith("offline-rl "):
                line += " --set evaluation_duration=1" * bool(re.match("offline-rl train .*--env", line))
                result = cli(*shlex.split(line, comments=True)[1:])
                assert result.exit_code == 0, f"{line}\n{result.output}"


@EVERY_PAGE
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], anchor


def test_the_page_of_options_is_current():
    assert (ROOT / "docs/options.md").read_text() == runpy.run_path(str(ROOT / "tools/write_options.py"))["page"]()


def test_every_public_name_resolves_and_is_documented():
    assert all(getattr(offline_rl, name).__doc__ for name in offline_rl.__all__)
