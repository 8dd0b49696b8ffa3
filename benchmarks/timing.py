import json
import statistics
import time


def in_turns(actions, rounds):
    """Each action's results. They take turns, so that a busy moment slows them all alike."""
    results = {name: [] for name in actions}
    for _ in range(rounds):
        for name, action in actions.items():
            results[name].append(action())
    return results


def seconds_of(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def medians_ms(actions, rounds):
    """After one round to warm up."""
    timed = {name: lambda action=action: seconds_of(action) for name, action in actions.items()}
    times = in_turns(timed, rounds + 1)
    return {name: round(1000 * statistics.median(each[1:]), 3) for name, each in times.items()}


def report(results):
    for title, figures in results.items():
        if isinstance(figures, dict):
            figures = "  ".join(f"{name} {value}" for name, value in figures.items())
        print(f"{title:<16}", figures)
    print(json.dumps(results))
