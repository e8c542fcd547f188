"""Putting the sections together."""

import itertools
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any, Unpack

import jinja2

from offline_rl.core import addresses, files
from offline_rl.core.errors import OfflineRLError, suggests_keywords
from offline_rl.data.dataset import Dataset
from offline_rl.data.loading import Source, Stream, listed, paths_of, with_defaults
from offline_rl.data.read_options import ReadKeywords
from offline_rl.data.tools.overlap import is_same_file
from offline_rl.reporting.dataset_sections import dataset_section
from offline_rl.reporting.sections import short_names, shown

_MOST_PLANNERS = 4


@suggests_keywords
def report(
    sources: Source | Sequence[Source], out: str | Path, *, overwrite: bool = False, **options: Unpack[ReadKeywords]
) -> dict[str, Any]:
    """Write one self-contained HTML page about training runs and datasets.

    Args:
        sources: One or a list of: a run folder, a folder that holds runs, a dataset's path, a `Dataset` or a stream.
        out: The local file to write. Its name must end in `.html` or `.htm`.
        overwrite: Whether to replace an existing file.
        **options: The reading options of `load`, such as `columns` or `env`. They apply to the datasets.

    Returns:
        A dict with the `path` of the page, and the numbers of `runs` and `datasets` that it covers.

    Example:
        ```python
        offline_rl.report("datasets/pendulum-noisy.parquet", "pendulum.html")
        ```
    """
    files.refuse_uri(out)
    path = Path(out).expanduser()
    if path.suffix not in (".html", ".htm"):
        raise OfflineRLError(f"A report is a web page, so end the name {out} in .html.")
    if any(is_same_file(source, path) for source in paths_of(sources)):
        raise OfflineRLError(f"The report {out} would replace the data that it is about. Choose another name.")
    if not overwrite:
        files.refuse_existing(path)
    found = [(source, _runs_in(source)) for source in listed(sources)]
    runs = list(dict.fromkeys(run for _, inside in found for run in inside))
    datasets = [source for source, inside in found if not inside]
    if not found or (options and not datasets):
        raise OfflineRLError("Give runs or datasets to report on. Options for reading apply only to datasets.")
    sections = [dataset_section(source, options) for source in datasets]
    if runs:
        # Only runs need torch.
        from offline_rl.reporting.plan_sections import plan_section
        from offline_rl.reporting.run_sections import run_sections
        from offline_rl.runs.run import Run

        logs, names = [with_defaults(source, options) for source in datasets], short_names(runs)
        plans = filter(None, (plan_section(Run(run), names[str(run)], logs) for run in runs))
        sections = [*run_sections(runs, logs), *itertools.islice(plans, _MOST_PLANNERS), *sections]
    template = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    engine = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = engine.from_string(template).render(sections=sections, shown=shown)
    files.write_whole(path, page.encode(errors="replace"))
    return {"path": os.fspath(out), "runs": len(runs), "datasets": len(datasets)}


def _runs_in(source: Source) -> list[Path]:
    """The run that a path names, or those in the folders below it."""
    if isinstance(source, Dataset | Stream) or addresses.is_remote(os.fspath(source)):
        return []
    path = Path(source).expanduser()
    if (path / "config.toml").exists() and (path / "spaces.json").exists():
        return [path]
    return [
        run
        for folder in sorted(path.glob("[!.]*/"))
        if not folder.is_symlink() or (folder / "config.toml").exists()
        for run in _runs_in(folder)
    ]
