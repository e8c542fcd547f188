"""One module per format, and the names with which anyone writes another. `docs/extending.md` shows how."""

from offline_rl.core.names import Names
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.decoding.source import Source, folders
from offline_rl.data.formats.base import Facts, Format
from offline_rl.data.formats.registry import formats, register
from offline_rl.data.read_state import Place, Reading

__all__ = ["Facts", "Format", "Fragment", "Names", "Place", "Reading", "Source", "folders", "formats", "register"]
