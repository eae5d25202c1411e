"""For tests: the drill as a function, and the checks that every adapter must pass."""

from resumable._tools.conformance import AdapterConformance
from resumable._tools.drill import Report, drill

__all__ = ["AdapterConformance", "Report", "drill"]
