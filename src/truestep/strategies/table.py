"""The strategies by name."""

from truestep.strategies.base import Setup, Strategy


def create(setup: Setup) -> Strategy:
    return Strategy(setup)
