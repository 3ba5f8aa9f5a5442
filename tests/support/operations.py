"""Counting the work that some code does, so that a test can bound its growth without a clock."""

import sys


def count_operations(work):
    """Counts the lines of Python that run, and the functions that are called, during `work()`.

    A built-in counts once, however much it does, so this cannot see a copy of a long list.
    """
    count = 0

    def on_line(frame, event, argument):
        nonlocal count
        count += 1
        return on_line

    def on_call(frame, event, argument):
        nonlocal count
        count += event == "c_call"

    earlier_trace, earlier_profile = sys.gettrace(), sys.getprofile()
    sys.settrace(on_line)
    sys.setprofile(on_call)
    try:
        work()
    finally:
        sys.settrace(earlier_trace)
        sys.setprofile(earlier_profile)
    return count
