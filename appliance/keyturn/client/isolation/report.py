"""What the operator is shown."""

from dataclasses import asdict
from typing import Any

from keyturn.client.isolation.verdict import Verdict
from keyturn.columns import aligned

MOST_REASONS = 12
MARKS = {"pass": "ok", "fail": "FAIL", "inconclusive": "--"}
HEADINGS = "", "check", "answers", "others' words", "others' hits", "widest gap", "of tolerance"
ENDINGS = {
    "pass": "Passed: no answer showed a trace of another tenant or user.",
    "fail": "Failed.",
    "inconclusive": "Inconclusive, which is no pass.",
}


def document(verdict: Verdict) -> dict[str, Any]:
    return {
        "passed": verdict.result == "pass",
        "verdict": verdict.result,
        "reasons": verdict.reasons,
        "callers": {
            name: {key: getattr(scale, key) for key in ("noise", "separation", "tolerance")}
            for name, scale in verdict.scales.items()
        },
        "checks": {
            name: {
                "passed": verdict.result_of(check) == "pass",
                "verdict": verdict.result_of(check),
            }
            | {key: value for key, value in asdict(check).items() if not isinstance(value, list)}
            for name, check in verdict.checks.items()
        },
    }


def text(verdict: Verdict) -> str:
    checks, reasons = verdict.checks.values(), verdict.reasons
    rows: list[tuple[object, ...]] = [HEADINGS]
    for name, check in verdict.checks.items():
        counts = check.answers, check.foreign_words, check.foreign_hits
        gaps = ("", "") if check.gap is None else (f"{check.gap:.4f}", f"{check.share:.0%}")
        rows.append((MARKS[verdict.result_of(check)], name, *counts, *gaps))
    margin = min(scale.separation / scale.tolerance for scale in verdict.scales.values())
    lines = [
        aligned(rows, left=(0, 1)),
        "",
        "A gap is how far log-probabilities are from the solo run's. Each caller's gap to the",
        f"nearest other is at least {margin:.0%} of its tolerance.",
        f"Of {sum(check.answers for check in checks)} answers, "
        f"{sum(check.own_words for check in checks)} said their own secret word and "
        f"{sum(check.own_hits for check in checks)} hit their own cache.",
        "",
        ENDINGS[verdict.result],
        *(f"  {reason}" for reason in reasons[:MOST_REASONS]),
    ]
    if len(reasons) > MOST_REASONS:
        lines.append(f"  and {len(reasons) - MOST_REASONS} more, which --json lists")
    return "\n".join(lines)
