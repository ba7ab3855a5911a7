"""Which cases `make test` leaves to `make test-all`."""

from collections import defaultdict
from itertools import combinations


def left_out(items):
    by_test = defaultdict(list)
    for item in items:
        by_test[item.function, bool(item.get_closest_marker("gpu"))].append(item)
    for cases in by_test.values():
        if cases[0].get_closest_marker("slow"):
            yield from cases
        elif sample := cases[0].get_closest_marker("sample"):
            yield from _beyond_sample(cases, sample.args)
        elif cases[0].get_closest_marker("pairs"):
            yield from _beyond_pairs(cases)


def _beyond_sample(cases, names):
    """A name is a case's id, or some of its parts. If one names no case, all run, so that none is lost to a typo."""
    named = [[case for case in cases if f"-{name}-" in f"-{case.callspec.id}-"] for name in names]
    return set(cases).difference(*named) if all(named) else ()


def _beyond_pairs(cases):
    """With three axes or more, every pair of values still meets.

    With two, pairs would be the whole product, so there every value runs, with partners that change.
    """
    covers = {case: _covered_by(case) for case in cases}
    missing = set().union(*covers.values())
    while missing:
        missing -= covers.pop(max(covers, key=lambda case: len(covers[case] & missing)))
    return covers


def _covered_by(case):
    params = case.callspec.params
    axes = [
        [mark.args[0]] if isinstance(mark.args[0], str) else mark.args[0] for mark in case.iter_markers("parametrize")
    ]
    axes += [[name] for name in params if not any(name in names for names in axes)]  # A fixture's.
    values = [(place, repr([params[name] for name in names])) for place, names in enumerate(axes)]
    return set(combinations(values, 2 if len(axes) > 2 else 1))
