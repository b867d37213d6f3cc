"""Patterns that classify a table's column by its name."""

import re

PATH_HEADER = re.compile(r"(image|img|file|rel|relative)?_?(path|name|file|filename|filepath|image|img|id)s?")
LABEL_HEADER = re.compile(r"(label|class|target|category)(s|es)?_?(name|id|idx|index)?")
INDEX_HEADER = re.compile(r"(unnamed|level)_*\d+|index|idx|row|#|")
ID_HEADER = re.compile(
    r".*ids?|id_.*|(.*_)?(idx|index|key|no|nr|num|number)|image|img|file|photo|sample|user"
)
METADATA_HEADER = re.compile(
    r"(.*_)?(width|height|size|bytes|split|partition|k?fold|set|subset|usage|url|hash|md5|date|time|timestamp"
    r"|license|captions?|text|prompt|sentence|description|objects|b?box(es)?|weight|score|confidence|path|file"
    r"|filename)|is_(valid|val|train|test)|[xwh]"
)


def matches_header(column_name: str, *patterns: re.Pattern[str]) -> bool:
    """Returns whether `column_name` matches any of `patterns`, after conversion to snake_case."""
    normalized_name = re.sub(
        r"[ .:-]", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column_name.lstrip("# ") or column_name).lower()
    )
    return any(pattern.fullmatch(normalized_name) for pattern in patterns)
