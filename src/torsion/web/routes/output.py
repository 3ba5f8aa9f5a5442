"""The routes that read the output of jobs."""

from itertools import groupby
from typing import Annotated

from litestar import Controller, Response, get
from litestar.params import QueryParameter
from msgspec import Struct

from torsion.web.routes.parameters import (
    BLOCKING,
    Client,
    Cursor,
    Flag,
    JobId,
    Limit,
    Stream,
)

_MAX_ELEMENT_LOG_BYTES = 256 * 1024
_MAX_LOG_PAGE_BYTES = 1024 * 1024


class ElementLog(Struct):
    """The start of one element's output. Bytes that are not UTF-8 are replaced."""

    index: int
    text: str
    is_complete: bool  # If this is false, /output has the rest.


class LogPage(Struct):
    """The output of some elements. `next` is the cursor of the next page, or None on the last."""

    items: list[ElementLog]
    next: int | None


class Output(Controller):
    """Only a job's owner may use these routes."""

    path = "/jobs"

    @get("/{job_id:str}/logs", **BLOCKING)
    def read_array_output(
        self,
        client: Client,
        job_id: JobId,
        stream: Stream = "output",
        failed: Flag = False,
        with_reruns: Flag = False,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> LogPage:
        """Returns the output of an array's elements, in order. Only its owner may read it.

        Elements that have written nothing are left out.
        """
        items: list[ElementLog] = []
        page_bytes = 0
        pieces = client.element_output(
            job_id, stream, failed=failed, with_reruns=with_reruns, first=cursor or 0
        )
        for index, of_one_element in groupby(pieces, key=lambda piece: piece.element):
            if len(items) == limit or page_bytes >= _MAX_LOG_PAGE_BYTES:
                return LogPage(items, index)
            data = b""
            for piece in of_one_element:
                data += piece.data
                if len(data) > _MAX_ELEMENT_LOG_BYTES:
                    # The page ends here, so that the rest of this element need not be read.
                    text = data[:_MAX_ELEMENT_LOG_BYTES].decode(errors="replace")
                    return LogPage([*items, ElementLog(index, text, is_complete=False)], index + 1)
            items.append(ElementLog(index, data.decode(errors="replace"), is_complete=True))
            page_bytes += len(data)
        return LogPage(items, None)

    @get("/{job_id:str}/output", media_type="application/octet-stream", **BLOCKING)
    def read_output(
        self,
        client: Client,
        job_id: JobId,
        stream: Stream = "output",
        offset: Annotated[int, QueryParameter(ge=0, le=2**53)] = 0,
    ) -> Response[bytes]:
        """Returns up to 256 kB of a job's output, from `offset` on. Only its owner may read it.

        The header Output-Size gives the size of the whole file.
        """
        data, size = client.read(job_id, stream, offset)
        return Response(data, headers={"Output-Size": str(size)})
