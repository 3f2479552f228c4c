"""Telling a model that goes round in circles from one that makes progress."""

from attrs import Factory, define

LONGEST_CYCLE = 4
STALE_CALLS = 2


@define
class Repeats:
    """The calls of one turn, by signature."""

    history: list[str] = Factory(list)
    results: dict[str, object] = Factory(dict)
    nudged: dict[str, int] = Factory(dict)
    """For each call that a nudge was about, the length of its cycle."""
    nudged_cycles: set[frozenset[str]] = Factory(set)
    stale: int = 0
    """How many calls in a row were nudged about and gave their previous result again."""
    width: int = 0
    """The calls in the latest reply. A wide reply that is sent again is a cycle too."""

    def add(self, calls: list[tuple[str, object]]) -> None:
        """Take in the signatures and results of one reply."""
        self.width = len(calls)
        for signature, result in sorted(calls, key=lambda call: call[0]):
            unchanged = signature in self.nudged and self.results[signature] == result
            self.stale = self.stale + 1 if unchanged else 0
            self.results[signature] = result
            self.history.append(signature)

    def new_cycle(self, window: int) -> frozenset[str]:
        """The calls that have just come round `window` times, unless the model was already told."""
        history = self.history
        for period in (*range(1, LONGEST_CYCLE + 1), self.width):
            if period and len(history) >= period * window and history[-1] == history[-1 - period]:
                lap = history[-period:]
                if history[-period * window :] == lap * window and frozenset(lap) not in self.nudged_cycles:
                    return frozenset(lap)
        return frozenset()

    def nudge(self, window: int) -> None:
        cycle = self.new_cycle(window)
        self.nudged_cycles.add(cycle)
        self.nudged.update(dict.fromkeys(cycle, len(cycle)))
        self.stale = 0

    @property
    def stuck(self) -> bool:
        return self.stale >= STALE_CALLS and self.stale >= self.nudged[self.history[-1]]
