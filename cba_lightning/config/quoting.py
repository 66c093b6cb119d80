"""Quotes the values of overrides, where Hydra would otherwise misread or refuse them.

Its grammar reads `2024_01_15` as a number, and refuses `~` and accents outside quotes.
"""

import re
from collections.abc import Iterable

from hydra.core.override_parser.types import Quote, QuotedString

PATHS = (
    *("data.root", "data.cache", "data.labels", "data.test_labels", "data.include"),
    *("out", "like", "continue_from"),
)
# Hydra reads such a word as the string that it is.
_WORD = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z/][\w./+-]*", re.ASCII | re.IGNORECASE)
_READ_AS_TYPED = re.compile(f"{_WORD.pattern}|null", _WORD.flags)
_READABLE = re.compile(r"[\w /\\.:+*@%$?|-]*", re.ASCII)


def quote_values(overrides: Iterable[str]) -> list[str]:
    """Quote what Hydra would misread, so that a path is taken as typed. A comma still sweeps."""

    def quote(override: str) -> str:
        key, equals, value = override.partition("=")
        is_path = key.lstrip("+") in PATHS
        if not equals or re.search(r"^['\"]|\$\{" if is_path else r"['\"(\[{]", value):
            return override
        if key.lstrip("+") == "data.labels" and re.fullmatch(r"\[.*\]", value):
            if re.search(r"^\[['\"]", value):
                return override
            return f"{key}=[{','.join(quoted(one.strip()) for one in value[1:-1].split(','))}]"
        plain = _READ_AS_TYPED if is_path else _READABLE
        parts = (part if plain.fullmatch(part) else quoted(part) for part in value.split(","))
        return f"{key}={','.join(parts)}"

    # Hydra cannot be told to choose no option, which is what the default does.
    return [quote(override) for override in overrides if override != "experiment=null"]


def as_string(text: str) -> str:
    """The text, in quotes if Hydra might otherwise read it as something other than a string."""
    return text if _WORD.fullmatch(text) else quoted(text)


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
