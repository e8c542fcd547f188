"""URIs, and the secrets that people type into them."""

import re
import urllib.parse
from typing import NamedTuple

# One slash will do, since that is what `Path` leaves of two.
_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")
# Secrets are pasted unescaped, so one may hold any character. It ends at the last @ before the options.
_CREDENTIALS = re.compile(r"[^/:@?]*:[^@]*@(?:(?:(?!\?\w+=).)*@)?|[^/?]*@", re.DOTALL)
_HOST_AND_PORT = re.compile(r"[\w.-]+:\d{1,5}/")
_SCHEMES_WITH_PORTS = ("hdfs", "viewfs", "http", "https")
# The options of `pyarrow.fs` that say where or how. Any other may be a token.
_PUBLIC_OPTIONS = {
    *("endpoint_override", "region", "scheme", "allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open"),
    *("smart_defaults", "tls_ca_file_path", "tls_ca_dir_path", "tls_verify_certificates", "enable_tls"),
    *("location", "project_id", "retry_limit_seconds", "credential_kind"),
    *("user", "replication", "buffer_size", "default_block_size", "use_mmap"),
}


class Address(NamedTuple):
    """The parts of a URI, as they were typed."""

    scheme: str
    credentials: str
    place: str
    options: list[str]

    @property
    def endpoint(self) -> str | None:
        return dict(urllib.parse.parse_qsl("&".join(self.options))).get("endpoint_override")


def is_uri(path: str) -> bool:
    return bool(_SCHEME.match(path))


def is_remote(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def parse(uri: str) -> Address:
    scheme, rest = re.split("://?", uri, maxsplit=1)
    has_port = scheme in _SCHEMES_WITH_PORTS and _HOST_AND_PORT.match(rest)
    found = None if has_port else _CREDENTIALS.match(rest)
    credentials = found[0] if found else ""
    place, _, query = rest[len(credentials) :].partition("?")
    return Address(scheme, credentials[:-1], place, query.split("&") if query else [])


def without_credentials(path: str) -> str:
    """A path as it may be shown or stored. It keeps what is needed to find the same data again."""
    if "://" not in path and not is_uri(path):
        return path
    scheme, credentials, place, options = parse(path)
    user = credentials.partition(":")[0]
    is_public = user == "anonymous" or scheme in ("abfs", "abfss")  # Azure's is the container
    lead = f"{user}@" if user and is_public else ""
    if re.search("@.*/", credentials):  # that @ may have been the place's own, so do not make up another place
        lead = "...@"
    public = [option for option in options if option.partition("=")[0] in _PUBLIC_OPTIONS]
    query = "&".join(re.sub(r"=(\w+://)?.*(@|%40)", r"=\1", option) for option in public)
    return f"{scheme}://{lead}{place}{'?' * bool(query)}{query}"


def escaped(uri: str) -> str:
    """The URI for a library, which would take the first slash of a secret for the end of the host."""
    scheme, credentials, _, _ = parse(uri)
    if not credentials or re.search("@.*/", credentials):
        return uri
    rest = uri[len(f"{scheme}://{credentials}") :]
    return f"{scheme}://{urllib.parse.quote(credentials, safe=':%')}{rest}"


def redacted(error: BaseException, uri: str) -> str:
    """A library's complaint about `uri`, which may quote any piece of it."""
    shown = without_credentials(uri)
    text = str(error).replace(escaped(uri), shown).replace(uri, shown)
    hidden = {*re.findall(r"[^\W_]{3,}", f"{uri} {urllib.parse.unquote(uri)}")} - {*re.findall(r"[^\W_]+", shown)}
    return re.sub(r"[^\W_]+", lambda word: "***" if word[0] in hidden else word[0], text)
