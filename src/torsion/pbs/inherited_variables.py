"""Keeping what Torsion chose for one job from reaching a job that it submits with -V.

Users set the same variables on purpose, so the name alone does not tell. Each of Torsion's values
therefore has a copy under another name.
"""

_COPY = b"TORSION_SET_"


def marked(variables: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """These variables, and a copy of each that shows whose it is."""
    return variables | {_COPY + name: value for name, value in variables.items()}


def users_own(exported: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """A submitter's environment, without the values that Torsion set and nobody has changed."""
    return {
        name: value
        for name, value in exported.items()
        if not name.startswith(_COPY) and exported.get(_COPY + name) != value
    }
