"""Formats the suite's results as Markdown tables and a chart."""

import statistics

from matplotlib import pyplot

from benchmarks.cases import CASES

COMMON_COLUMNS = ["Loader", "Samples/s", "Over the first (range)", "First batch, s"]
WARM_COLUMNS = ["Warm cache", *COMMON_COLUMNS, "CPU µs per sample", "Peak PSS, MB", "Step idle"]
COLD_COLUMNS = [
    "Cold, simulated storage",
    *COMMON_COLUMNS,
    "Seeks per sample",
    "Read over stored",
    "MB ahead",
]
CHART_TITLES = {
    "photos": "ImageNet training transforms, warm",
    "hdd-photos": "The same, cold, on a simulated HDD",
}


def compute_median(result, metric):
    return statistics.median(run[metric] for run in result["runs"])


def _format_cells(result, baseline, is_warm):
    if "skipped" in result:
        return [f"skipped: {result['skipped']}"]
    ratios = [
        run["rate"] / baseline_run["rate"]
        for run, baseline_run in zip(result["runs"], baseline.get("runs", []), strict=False)
    ]
    ratio = (
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        if ratios and result is not baseline
        else ""
    )
    cells = [f"{compute_median(result, 'rate'):,.0f}", ratio, f"{compute_median(result, 'first'):.3f}"]
    if is_warm:
        training = [f"{result['pss']:,.0f}", f"{result['idle']:.0%}"] if "pss" in result else []
        return [*cells, f"{1e6 * compute_median(result, 'cpu'):,.1f}", *training]
    ahead = f"{max(run['ahead'] for run in result['runs']) / 1e6:.1f} of {result['budget'] / 1e6:.1f}"
    read = f"{compute_median(result, 'read') / result['size']:.2f}x"
    return [*cells, f"{compute_median(result, 'seeks'):.3f}", read, ahead if result["budget"] else ""]


def format_tables(results_by_case):
    tables = []
    for is_warm, header in ((True, WARM_COLUMNS), (False, COLD_COLUMNS)):
        rows = [
            [
                "" if index else name,
                loader_name,
                *_format_cells(result, next(iter(results.values())), is_warm),
            ]
            for name, results in results_by_case.items()
            if (CASES[name].storage == "warm") == is_warm
            for index, (loader_name, result) in enumerate(results.items())
        ]
        if rows:
            rows = [header, ["---"] * len(header), *(row + [""] * (len(header) - len(row)) for row in rows)]
            tables.append("".join(f"| {' | '.join(row)} |\n" for row in rows))
    return "\n".join(tables)


def save_chart(results_by_case, path):
    names = [name for name in CHART_TITLES if name in results_by_case] or list(results_by_case)[:2]
    figure, axes = pyplot.subplots(1, len(names), figsize=(11, 3.6), layout="constrained", squeeze=False)
    for axis, name in zip(axes[0], names, strict=True):
        rates = sorted(
            (compute_median(result, "rate"), loader_name)
            for loader_name, result in results_by_case[name].items()
            if "runs" in result
        )
        colors = ["tab:blue" if loader_name.startswith("fastload") else "silver" for _, loader_name in rates]
        axis.bar_label(
            axis.barh([loader_name for _, loader_name in rates], [rate for rate, _ in rates], color=colors),
            fmt="{:,.0f}",
        )
        axis.set(title=CHART_TITLES.get(name, name), xlabel="Samples/s")
        axis.margins(x=0.12)
    figure.savefig(path, dpi=90)
