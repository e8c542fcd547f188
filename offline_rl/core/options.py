"""Typed, frozen option sets, built from dotted keys."""

import difflib
import inspect
import io
import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from offline_rl.core.errors import OfflineRLError, plainly_spelt, suggestion

# What papers and other libraries call our options. A config has some of each row's.
_OTHER_NAMES = {
    "learning_rate": ("lr", "actor_lr", "critic_lr"),
    "lr": ("actor_lr", "critic_lr"),
    "batch_size": ("train_batch_size", "sgd_minibatch_size"),
    "minibatch_size": ("sgd_minibatch_size",),
    "discount": ("gamma",),
    "discount_factor": ("gamma",),
    "gae_lambda": ("lambda",),
    "n_epochs": ("num_sgd_iter",),
    "num_epochs": ("num_sgd_iter",),
    "clip_range": ("clip_param",),
    "ent_coef": ("entropy_coeff",),
    "max_grad_norm": ("grad_clip",),
    "buffer_size": ("replay_buffer_config.capacity",),
    "learning_starts": ("num_steps_sampled_before_learning_starts",),
    "net_arch": ("model.fcnet_hiddens",),
    "hidden_sizes": ("model.fcnet_hiddens",),
}
_WORD = r" *[^\W\d][\w./-]* *"


def _check_points(points: list[list[float]]) -> list[list[float]]:
    if any(len(point) != 2 or point[1] < 0 for point in points) or points != sorted(points, key=lambda p: p[0]):
        raise ValueError("write [[step, value], ...] with rising steps and values of 0 or more")
    return points


Fraction = Annotated[float, Field(ge=0, le=1)]
Points = Annotated[list[list[float]], AfterValidator(_check_points)]


class Options(BaseModel):
    """Base of every config. A field's docstring is its documentation."""

    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )
    defaults: ClassVar[dict[str, Any]] = {}
    """Where this class has other defaults than its parents and its tables, by dotted key."""

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, values: Any) -> Any:
        defaults: dict[str, Any] = {}
        for parent in reversed(cls.__mro__):  # a field that is declared anew brings its own default
            declared = inspect.get_annotations(parent)
            defaults = {key: x for key, x in defaults.items() if key.partition(".")[0] not in declared}
            defaults |= dotted(vars(parent).get("defaults", {}))
        return _nested(defaults | dotted(values)) if defaults and isinstance(values, dict) else values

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
                meant = " or ".join(map(repr, _meant(plainly_spelt(key), known)))
                hint = f"Did you mean {meant}?" if meant else f"The options: {', '.join(known)}"
                raise OfflineRLError(f"Unknown option '{key}'. {hint}")

    @classmethod
    def build(cls, *layers: Mapping[str, Any]) -> Self:
        """The options that result when each layer of dotted or nested keys overrides those before it."""
        values = {key: value for layer in layers for key, value in dotted(layer).items()}
        cls.check_keys(values)
        try:
            return cls.model_validate(_nested(values))
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ")
            path = ".".join(map(str, problem["loc"]))
            wrong = next((name for name in cls.dotted_keys() if f"{path}.".startswith(f"{name}.")), None)
            where = f"Option '{wrong}' cannot be {problem['input']!r}" if wrong else "These options conflict"
            choices = re.findall("'(.*?)'", problem["ctx"]["expected"]) if problem["type"] == "literal_error" else []
            raise OfflineRLError(f"{where}: {reason}.{suggestion(problem['input'], choices)}") from None

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)


def _meant(key: str, known: list[str]) -> list[str]:
    """The options that an unknown key may stand for: in another table, by another name, or with a slip of the hand."""
    if key in known:
        return [key]
    table, _, word = key.rpartition(".")
    places: dict[str, list[str]] = {}
    for name in known:
        places.setdefault(name.rpartition(".")[2], []).append(name)
    for other, ours in _OTHER_NAMES.items():
        if found := [name for name in ours if name in known]:
            places[other] = [*places.get(other, []), *found] if table else [*found, *places.get(other, [])]
    if nearest := difflib.get_close_matches(word, places, n=1, cutoff=0.75):
        found = places[nearest[0]]
        return [name for name in found if name.rpartition(".")[0] == table] or found
    return difflib.get_close_matches(key, known, n=1)


def dotted(options: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one mapping from dotted keys."""
    flat = {}
    for key, value in options.items():
        if isinstance(value, Mapping):
            flat.update(dotted(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = _as_lists(value)
    return flat


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *tables, last = key.split(".")
        table = nested
        for name in tables:
            if not isinstance(table.get(name), dict):
                table[name] = {}
            table = table[name]
        table[last] = value
    return nested


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def parse_assignment(text: str, flag: str = "--set") -> tuple[str, Any]:
    """`KEY=VALUE` with a TOML value. Shells strip quotes, so a bare word counts as a string, in a list too."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise OfflineRLError(f"{flag} {text}: write it as KEY=VALUE, such as lr=3e-4.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError as error:
        if re.fullmatch(rf"\[{_WORD}(,{_WORD})*\]", value):
            return key, [parse_assignment(f"{key}={word}")[1] for word in value[1:-1].split(",")]
        if value[:1] in ("[", "{", '"', "'"):
            raise OfflineRLError(
                f"{flag} {text}: the value is not valid TOML ({error}). Close every bracket, and put text in double "
                f"""quotes. Single quotes around the whole keep the shell from removing them: {flag} 'KEY=["a","b"]'"""
            ) from None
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
