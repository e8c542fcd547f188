"""MkDocs hooks: publish the repository's files that the docs link to, and fill in the reference from the source."""

import inspect
import json
import posixpath
import re
import textwrap
from pathlib import Path

import click
from mkdocs.structure.files import File, InclusionLevel

from offline_rl import __version__
from offline_rl.cli import main
from offline_rl.cli.shell import ReadingFlag

ROOT = Path(__file__).parent.parent
OUTSIDE = "repository/"  # the site's folder for what lies outside docs/
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
LANGUAGES = {".py": "python", ".toml": "toml", ".txt": "text", ".yml": "yaml", "": "text"}


def on_config(config):
    config.copyright = f"offline-rl {__version__}, under the Apache License 2.0"


def on_files(files, config):
    waiting = files.documentation_pages()
    while waiting:
        page = waiting.pop()
        for link in LINK.findall(page.content_string):
            path = linked_path(page, link)
            if not path.startswith("docs/") and (ROOT / path).is_file() and site_path(path) not in files.src_uris:
                file = File.generated(config, site_path(path), content=published(path))
                file.inclusion = InclusionLevel.NOT_IN_NAV
                files.append(file)
                waiting += [file] * path.endswith(".md")


def on_page_markdown(markdown, page, **_):
    folder = posixpath.dirname(page.file.src_uri) or "."
    markdown = LINK.sub(lambda link: posixpath.relpath(site_path(linked_path(page.file, link[0])), folder), markdown)
    markdown = re.sub(r"^::: offline_rl\.(\w+)$(?!\n +options)", with_public_members, markdown, flags=re.MULTILINE)
    return re.sub("<!-- commands -->", lambda _: commands(), markdown)


def on_page_content(html, page, files, **_):
    """Docstrings name a page by its path, as in `docs/datasets.md`. In the reference, that becomes a link."""

    def link(named):
        file = files.get_file_from_path(named[1])
        return f'<a href="{file.url_relative_to(page.file)}">{named[0]}</a>' if file else named[0]

    return re.sub(r"<code>docs/([\w/-]+\.md)</code>", link, html) if page.url.startswith("reference/") else html


def linked_path(file, link):
    """Where a link leads in the repository."""
    source = file.src_uri.removeprefix(OUTSIDE) if file.src_uri.startswith(OUTSIDE) else f"docs/{file.src_uri}"
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), link))


def site_path(path):
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return OUTSIDE + path + ".md" * (Path(path).suffix in LANGUAGES)


def published(path):
    """Source code becomes a page. Markdown is one already, and data is there to be downloaded."""
    if (language := LANGUAGES.get(Path(path).suffix)) is None:
        return (ROOT / path).read_bytes()
    return f"---\nsearch:\n  exclude: true\n---\n# {path}\n\n````{language}\n{(ROOT / path).read_text()}````\n"


def with_public_members(directive):
    """Where the pinned interface lists a class's members, the others are for the package's own use."""
    pinned = (ROOT / "tests/release/interface.txt").read_text()
    if not (members := re.findall(rf"^python {directive[1]}\.(\w+)$", pinned, re.MULTILINE)):
        return directive[0]
    options = {"filters": [f"^({'|'.join(members)})$"], "inherited_members": True, "show_bases": False}
    return f"{directive[0]}\n    options: {json.dumps(options)}"


def commands():
    """What `--help` prints, with the flags for reading data listed once."""
    sections, reading = [], {}
    for name, command in main.commands.items():
        context = click.Context(command, info_name=f"offline-rl {name}")
        flags = [flag for flag in command.params if isinstance(flag, click.Option) and not flag.hidden]
        own = [flag.get_help_record(context) for flag in flags if not isinstance(flag, ReadingFlag)]
        shared = dict(flag.get_help_record(context) for flag in flags if isinstance(flag, ReadingFlag))
        reading |= shared
        usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
        sections += [
            f"## {name}",
            f"```text\n{usage}\n```",
            *map(paragraph, inspect.cleandoc(command.help).split("\n\n")),
        ]
        sections.append(table(own))
        if shared:
            names = ", ".join(f"`{flag.split()[0]}`" for flag in shared)
            sections.append(f"It also takes these [flags for reading data](#flags-for-reading-data): {names}.")
    return "\n\n".join([*sections, "## Flags for reading data", table(reading.items())])


def paragraph(text):
    """Click keeps the lines of a paragraph that starts with \\b."""
    if not text.startswith("\b\n"):
        return prose(text)
    title, _, lines = text[2:].partition("\n")
    if title.startswith("Example"):
        return f"```sh\n{textwrap.dedent(lines)}\n```"
    return f"```text\n{text[2:]}\n```"


def prose(text):
    """Help is plain text, in which nothing is markup."""
    text = re.sub(r"[\\`*_\[\]|]", r"\\\g<0>", text).replace("<", "&lt;")
    return re.sub(r"(?<![\w-])--[a-z][a-z-]*", r"`\g<0>`", text)


def table(records):
    rows = (f"| `{flag}` | {prose(meaning)} |" for flag, meaning in records)
    return "\n".join(["| Flag | Meaning |", "|---|---|", *rows])
