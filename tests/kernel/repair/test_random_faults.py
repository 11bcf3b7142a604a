from faults import footprint, inject, own_memory
from harness import PRELOADED, Kernel, wait_for


def test_random_faults_leave_right_sums_and_a_flat_footprint():
    with Kernel(3, PYTHONPATH=PRELOADED) as kernel:
        for index in inject(kernel, 3, 60, deaths=False):
            if index == 15:
                threads, descriptors, memory = footprint(kernel, own_memory)
        assert memory > 100e6
        # The last traceback holds a group or two, and others are freed on a thread.
        wait_for(lambda: footprint(kernel)[0] <= threads + 6)
        assert footprint(kernel)[1] <= descriptors + 24
        assert footprint(kernel, own_memory)[2] <= memory + 40e6
