"""A reason to refuse a file that is not damaged: it has two readings, or its data contradicts the usual one."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Check:
    name: str
    """The `kind` under which `validate` reports it."""
    evidence: str
    """What the data must show for the check to fail, as a sentence for the manual. Sound files almost never do."""
    message: str
    """The cause, with `{fields}` for the facts of the file at hand."""
    remedy: str
    """The flag for each reading. It may have `{fields}` too."""

    def refusal(self, **facts: Any) -> str:
        return f"{self.message.format(**facts)}. {self.remedy.format(**facts)}"
