"""Measurements as Markdown tables and a plot. A ratio over 1 means that tfl2jax is faster."""

import contextlib
import statistics

from benchmarks.timing import row

WHOLE = {
    "µs a sample": lambda m: m["predict"] * 1e6,
    "vs stock": lambda m: m["stock"] / m["predict"],
    "vs tuned": lambda m: m["tuned"] / m["predict"],
    "vs reference": lambda m: m["reference"] / m["predict"],
    "vs CpuRef": lambda m: m["portable"] / m["predict"],
    "% of ceiling": lambda m: 100 * m["at_ceiling"] / m["predict"],
    "batch vs predict": lambda m: m["predict"] / m["batch"],
    "vmap vs predict": lambda m: m["predict"] / m["vmap"],
    "one call vs stock": lambda m: m["stock"] / m["call"],
    "one call vs all cores": lambda m: m["all cores"] / m["call"],
    "invoke vs stock": lambda m: m["stock"] / m["invoke"],
    "first result, s": lambda m: m["first_result"],
}
STREAMING = {
    "µs a step": lambda m: m["scan"] * 1e6,
    "scan vs stock": lambda m: m["stock"] / m["scan"],
    "64 streams vs stock": lambda m: m["stock"] / m["streams"],
}


def _is_over_50_us(m):
    return m["stock"] > 5e-5


SUMMARY = [
    ("`predict` against tuned LiteRT", "vs tuned", 2, None),
    ("The same without models over 10", "vs tuned", 2, lambda m: m["tuned"] < 10 * m["predict"]),
    ("`predict` against stock LiteRT", "vs stock", 4, None),
    (
        "`predict` against the reference kernels, integer models",
        "vs reference",
        75,
        lambda m: m["kind"] == "integer",
    ),
    ("`predict` against `CpuRef`", "vs CpuRef", 1, None),
    ("`model(batch)` against `predict`", "batch vs predict", 1 / 1.2, None),
    ("`jit(vmap(model))`, batch 32, against `predict`", "vmap vs predict", 0.8, None),
    (
        "One call against LiteRT on all cores, models over 1 ms",
        "one call vs all cores",
        1.3,
        lambda m: m["all cores"] > 1e-3,
    ),
    ("One call against stock, models over 50 µs", "one call vs stock", 1, _is_over_50_us),
    ("`Interpreter.invoke` against stock, the same", "invoke vs stock", 1, _is_over_50_us),
    ("`scan` against stock", "scan vs stock", 2, None),
    ("64 streams under `vmap` against stock", "64 streams vs stock", 5, None),
]


def values(measured, column, applies=None):
    """By model, for those that have the figure."""
    found = {}
    for name, m in measured.items():
        with contextlib.suppress(KeyError):
            if m and (not applies or applies(m)):
                found[name] = (WHOLE | STREAMING)[column](m)
    return found


def print_tables(measured):
    # One measurement of a ceiling is easily disturbed.
    whole = [m for m in measured.values() if m and "ceilings" in m]
    kinds = whole[0]["ceilings"] if whole else ()
    ceilings = {kind: statistics.median(m["ceilings"][kind] for m in whole) for kind in kinds}
    for m in whole:
        m["at_ceiling"] = sum(count / ceilings[kind] for kind, count in m["operations"].items())
    row("Speed ratio", "Goal", "Median", "Geometric mean", "Lowest", "At the goal", is_heading=True)
    for title, column, goal, applies in SUMMARY:
        if ratios := list(values(measured, column, applies).values()):
            reached = f"{sum(ratio >= goal for ratio in ratios)} of {len(ratios)}"
            means = statistics.median(ratios), statistics.geometric_mean(ratios)
            row(title, goal, *means, min(ratios), reached)
    for columns in (WHOLE, STREAMING):
        table = [values(measured, column) for column in columns]
        print()
        row("Model", *columns, is_heading=True)
        for name in table[0]:
            title = name + " (after a near-tie)" * bool(measured[name]["near_ties"])
            row(title, *(column.get(name) for column in table))
    print("\nNot run by both:", ", ".join(name for name, m in measured.items() if not m) or "none")
    for kind, speed in ceilings.items():
        print(f"Ceiling for {kind}: {speed / 1e9:,.0f} GOP/s")


def plot(measured, path):
    from matplotlib import pyplot

    stock, tuned = values(measured, "vs stock"), values(measured, "vs tuned")
    names = sorted(stock, key=stock.get)
    figure, axes = pyplot.subplots(figsize=(8, 1 + 0.19 * len(names)), layout="constrained")
    for label, ratios, marker in (("stock LiteRT", stock, "o"), ("tuned LiteRT", tuned, "x")):
        axes.plot([ratios[name] for name in names], names, marker, label=f"against {label}")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="Throughput of predict, as a ratio", ylim=(-1, len(names)))
    axes.tick_params(axis="y", labelsize=8)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    figure.savefig(path)
