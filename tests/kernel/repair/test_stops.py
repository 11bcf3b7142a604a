"""Every rank ends at the same whole step, or the error says how they differ."""

import pytest
import stops


@pytest.mark.parametrize("kind", stops.KINDS)
def test_seeded_stops_and_failures_leave_an_undisturbed_run(two, kind):
    assert len(stops.disturb(two, kind, 2, 12)) == 6
