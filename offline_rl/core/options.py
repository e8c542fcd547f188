"""Typed, frozen option sets, built from dotted keys."""

import io
import json
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from offline_rl.core.errors import OfflineRLError, suggestion


def _check_points(points: list[list[float]]) -> list[list[float]]:
    if any(len(point) != 2 or point[1] < 0 for point in points) or points != sorted(points, key=lambda p: p[0]):
        raise ValueError("write [[step, value], ...] with rising steps and values of 0 or more")
    return points


Fraction = Annotated[float, Field(ge=0, le=1)]
Points = Annotated[list[list[float]], AfterValidator(_check_points)]


class Options(BaseModel):
    """Base of every config. A field's docstring is its documentation."""

    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def dotted_keys(cls, prefix: str = "") -> Iterator[str]:
        """Every dotted key that can be set."""
        for name, field in cls.model_fields.items():
            kind = field.annotation
            if isinstance(kind, type) and issubclass(kind, Options):
                yield from kind.dotted_keys(f"{prefix}{name}.")
            else:
                yield prefix + (field.alias or name)

    @classmethod
    def check_keys(cls, keys: Iterable[str]) -> None:
        known = list(cls.dotted_keys())
        for key in keys:
            if not any(key == name or key.startswith(f"{name}.") for name in known):
                moved = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
                hint = f" Did you mean '{moved[0]}'?" if moved else suggestion(key, known)
                raise OfflineRLError(f"Unknown option '{key}'.{hint or ' The options: ' + ', '.join(known)}")

    @classmethod
    def build(cls, *layers: Mapping[str, Any]) -> Self:
        """The options that result when each layer of dotted or nested keys overrides those before it."""
        values = {key: value for layer in layers for key, value in dotted(layer).items()}
        cls.check_keys(values)
        nested: dict[str, Any] = {}
        for key, value in values.items():
            *tables, last = key.split(".")
            table = nested
            for name in tables:
                if not isinstance(table.get(name), dict):
                    table[name] = {}
                table = table[name]
            table[last] = value
        try:
            return cls.model_validate(nested)
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ")
            path = ".".join(map(str, problem["loc"]))
            wrong = next((name for name in cls.dotted_keys() if f"{path}.".startswith(f"{name}.")), None)
            where = f"Option '{wrong}' cannot be {problem['input']!r}" if wrong else "These options conflict"
            raise OfflineRLError(f"{where}: {reason}.") from None

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)


def dotted(options: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one mapping from dotted keys."""
    flat = {}
    for key, value in options.items():
        if isinstance(value, Mapping):
            flat.update(dotted(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = _as_lists(value)
    return flat


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def parse_assignment(text: str, flag: str = "--set") -> tuple[str, Any]:
    """`KEY=VALUE` with a TOML value. Shells strip quotes, so a bare word counts as a string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise OfflineRLError(f"{flag} {text}: write it as KEY=VALUE, such as lr=3e-4.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError as error:
        if value[:1] in ("[", "{", '"', "'"):
            raise OfflineRLError(f"{flag} {text}: the value is not valid TOML ({error}).") from None
        return key, {"True": True, "False": False}.get(value, value)


def read_toml(path: str | Path) -> dict[str, Any]:
    try:
        raw = Path(path).read_bytes()
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read())
    except OSError as error:
        raise OfflineRLError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise OfflineRLError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise OfflineRLError(f"{path} is not valid TOML: {error}.") from None
