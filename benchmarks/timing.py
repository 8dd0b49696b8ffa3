import json
import statistics
import time


def medians_ms(actions, rounds):
    """The actions take turns, so that a busy moment slows them all alike."""
    times = {name: [] for name in actions}
    for _ in range(rounds + 1):
        for name, action in actions.items():
            start = time.perf_counter()
            action()
            times[name].append(time.perf_counter() - start)
    return {name: round(1000 * statistics.median(each[1:]), 3) for name, each in times.items()}


def report(results):
    for title, figures in results.items():
        print(f"{title:<16}", "  ".join(f"{name} {value}" for name, value in figures.items()))
    print(json.dumps(results))
