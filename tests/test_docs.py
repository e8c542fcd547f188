import re
import runpy
import shlex
from pathlib import Path

import pytest

import offline_rl
from tests.helpers import ROOT, cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REFERENCE = ROOT / "docs/reference"


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


@each_of(PAGES)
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
        for line in code.replace("\\\n", "").splitlines():
            if line.startswith("offline-rl "):
                line += " --set evaluation_duration=1" * bool(re.match("offline-rl train .*--env", line))
                result = cli(*shlex.split(line, comments=True)[1:])
                assert result.exit_code == 0, f"{line}\n{result.output}"


@each_of([*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", ROOT / "datasets/README.md"])
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor and linked.resolve().parent != REFERENCE:  # `make docs` checks the anchors that it generates
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], anchor


def test_the_page_of_options_is_current():
    assert (ROOT / "docs/options.md").read_text() == runpy.run_path(str(ROOT / "tools/write_options.py"))["page"]()


def test_every_public_name_resolves_and_is_documented():
    assert all(getattr(offline_rl, name).__doc__ for name in offline_rl.__all__)


def test_every_public_name_is_in_the_reference():
    text = "".join(page.read_text() for page in REFERENCE.glob("*.md"))
    assert set(re.findall(r"^::: offline_rl\.(\w+)$", text, re.MULTILINE)) == set(offline_rl.__all__)
