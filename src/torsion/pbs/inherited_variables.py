"""Keeping what Torsion chose for one job from reaching a job that it submits with -V.

Users set the same variables on purpose, so the name alone does not tell who set one.
Each of Torsion's values therefore has a copy under another name.
"""

_COPY_PREFIX = b"TORSION_SET_"


def marked(variables: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Returns the variables, with a copy of each that marks its value as set by Torsion."""
    return variables | {_COPY_PREFIX + name: value for name, value in variables.items()}


def users_own(exported: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Returns a submitter's environment, without what Torsion set and nobody has changed."""
    return {
        name: value
        for name, value in exported.items()
        if not name.startswith(_COPY_PREFIX) and exported.get(_COPY_PREFIX + name) != value
    }
