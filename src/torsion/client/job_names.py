"""Finding the job that a name, or the word `last`, stands for."""

import re
from typing import TYPE_CHECKING

from torsion.pbs import errors, input_limits
from torsion.pbs.escaping import one_line
from torsion.pbs.ids import is_id, number_in

if TYPE_CHECKING:
    from torsion.client.api import Client

_LAST = "last"
_WITH_INDICES = re.compile(r"(.+)(\[[-0-9,:]*\])")


def resolve(client: "Client", text: str) -> str:
    """Returns an id as it is. For a name or `last`, returns the id of the caller's newest such job.

    Indices may follow, as in `fit[3]` or `last[1-5]`.
    """
    if is_id(text):
        return text
    if (
        not text
        or len(text) > input_limits.NAME_CHARACTERS
        or " " in text
        or not text.isprintable()
    ):
        raise errors.refusal(errors.BAD_JOB_ID, one_line(text[:200]))
    with_indices = _WITH_INDICES.fullmatch(text)
    name, indices = with_indices.groups() if with_indices else (text, "")
    user = client.identity().user
    if job_id := _newest(client, user, name):
        return f"{number_in(job_id)}{indices}" if indices else job_id
    cause = (
        "you have no jobs"
        if name == _LAST
        else "it is neither an id nor the name of a job of yours"
    )
    raise errors.refusal(errors.UNKNOWN_JOB, cause, detail=text)


def _newest(client: "Client", user: str, name: str) -> str | None:
    text, limit = ("", 1) if name == _LAST else (name, 20)
    cursor = None
    while True:
        jobs, cursor = client.search(text, user=user, limit=limit, cursor=cursor)
        for job in jobs:
            if name in (_LAST, job.name):
                return job.id
        if cursor is None:
            return None
        limit = 200
