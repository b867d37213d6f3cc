"""Ranks source lines by their sampled time, and formats them for the report."""

import ast
import linecache
from collections import defaultdict
from typing import Any, NamedTuple

from fastload.metrics.call_site_profile import CallSiteProfile
from fastload.metrics.call_sites import CallSite, LoadingPhase, SlowPattern, is_public_name
from fastload.system.source_location import format_location

_MAX_CALL_LENGTH = 48
_MIN_SECOND_CALL_FRACTION = 0.3  # of the line's time
_PHASE_DESCRIPTIONS = {
    LoadingPhase.DATASET: "fetching samples",
    LoadingPhase.COLLATION: "collating the batch",
    LoadingPhase.SENDING: "sending the batch",
    LoadingPhase.SAMPLER: "sampling indices",
    LoadingPhase.IMAGE_PLANS: "image processing",
}


class LineProfile(NamedTuple):
    """One source line's profile. All fractions are of the total sampled time."""

    call_site: CallSite  # the slowest call site on the line
    time_fraction: float
    blocked_fraction: float  # the part of `time_fraction` spent blocked
    call_fractions: dict[str, float]  # by call description, in descending order
    pattern_fractions: dict[SlowPattern, float]

    @property
    def location(self) -> str:
        site = self.call_site
        return format_location(site.file, site.line) if site.file else f"({site.phase})"

    @property
    def call_description(self) -> str:
        first_call, *other_calls = self.call_fractions
        min_fraction = _MIN_SECOND_CALL_FRACTION * self.time_fraction
        for call in other_calls[:1]:
            if (
                first_call not in call
                and call not in first_call
                and self.call_fractions[call] >= min_fraction
            ):
                return f"{first_call}, {call}"
        return first_call

    @property
    def annotation(self) -> str:
        phase_labels = {LoadingPhase.COLLATION: "collate_fn", LoadingPhase.SAMPLER: "the sampler"}
        labels = (
            [f"in {self.call_site.function}", phase_labels.get(self.call_site.phase, "")]
            if self.call_site.file
            else []
        )
        return ", ".join(
            filter(
                None, [*labels, "mostly blocked" if self.blocked_fraction > self.time_fraction / 2 else ""]
            )
        )

    def to_dict(self) -> dict[str, Any]:
        site = self.call_site
        return {
            "file": site.file or None,
            "line": site.line or None,
            "function": site.function,
            "code": linecache.getline(site.file, site.line).strip(),
            "part": site.phase.value,
            "call": self.call_description,
            "calls": self.call_fractions,
            "share": self.time_fraction,
            "blocked": self.blocked_fraction,
        }


def _get_source_expression(call_site: CallSite) -> str:
    """Returns the source expression at `call_site`, with call arguments replaced by `...`."""
    source = linecache.getline(call_site.file, call_site.line)
    if call_site.column_range:
        # The columns are UTF-8 byte offsets.
        source = source.encode()[slice(*call_site.column_range)].decode(errors="replace")
    try:
        (statement,) = ast.parse(source.strip()).body
    except (SyntaxError, ValueError):
        return source.strip()
    if not isinstance(statement, ast.Expr | ast.Return | ast.Assign) or not (tree := statement.value):
        return source.strip()
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and (node.args or node.keywords):
            node.args, node.keywords = [ast.Constant(...)], []
    return ast.unparse(tree)


def _describe_call(call_site: CallSite) -> str:
    """Returns the transform's name, or else the public library function, or else the source expression."""
    if call_site.transform_name or not call_site.file:
        return call_site.transform_name or _PHASE_DESCRIPTIONS[call_site.phase]
    function = (
        call_site.library_function.removesuffix(".__init__")
        .removesuffix(".__call__")
        .removesuffix(".forward")
    )
    expression = (
        ""
        if function and (is_public_name(function) or not call_site.column_range)
        else _get_source_expression(call_site)
    )
    if len(expression) > _MAX_CALL_LENGTH:
        expression = f"{expression[: _MAX_CALL_LENGTH - 3]}..."
    return expression or (f"{function}(...)" if function else call_site.function)


def rank_lines(profile: CallSiteProfile) -> list[LineProfile]:
    """Returns a LineProfile for each line in `profile`, slowest first."""
    fractions_by_line: defaultdict[tuple[object, ...], dict[CallSite, float]] = defaultdict(dict)
    for site, fraction in profile.compute_time_fractions().items():
        fractions_by_line[(site.file, site.line) if site.file else (site.phase, site.transform_name)][
            site
        ] = fraction
    return sorted(map(_create_line_profile, fractions_by_line.values()), key=lambda line: -line.time_fraction)


def _create_line_profile(time_fractions: dict[CallSite, float]) -> LineProfile:
    call_fractions: defaultdict[str, float] = defaultdict(float)
    pattern_fractions: defaultdict[SlowPattern, float] = defaultdict(float)
    for site, fraction in time_fractions.items():
        call_fractions[_describe_call(site)] += fraction
        if site.slow_pattern:
            pattern_fractions[site.slow_pattern] += fraction
    return LineProfile(
        call_site=max(time_fractions, key=time_fractions.__getitem__),
        time_fraction=sum(time_fractions.values()),
        blocked_fraction=sum(fraction for site, fraction in time_fractions.items() if site.is_blocked),
        call_fractions=dict(sorted(call_fractions.items(), key=lambda item: -item[1])),
        pattern_fractions=dict(pattern_fractions),
    )


def format_table(lines: list[LineProfile]) -> list[str]:
    location_width = max(len(line.location) for line in lines)
    call_width = max(len(line.call_description) for line in lines)
    rows = (
        f"  {line.location:{location_width}}  {line.call_description:{call_width}}  "
        f"{line.time_fraction:4.0%}  {line.annotation}"
        for line in lines
    )
    return list(map(str.rstrip, rows))
