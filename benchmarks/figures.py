"""Takes measurements in turn, and prints them with their ratios."""

import statistics


def in_turn(rounds, **measures):
    """So that a machine whose speed drifts treats all alike."""
    results = {name: [] for name in measures}
    for _ in range(rounds):
        for name, measure in measures.items():
            results[name].append(measure())
    return results


def show(title, results, unit="s", scale=1):
    """The first is ours."""
    print(title)
    ours = statistics.median(next(iter(results.values())))
    for name, values in results.items():
        low, middle, high = (f(values) * scale for f in (min, statistics.median, max))
        ratio = f"  ours is {ours * scale / middle:.2f}x" if name != next(iter(results)) else ""
        print(f"  {name:20}{middle:8.4g} {unit} ({low:.4g} to {high:.4g}){ratio}")
