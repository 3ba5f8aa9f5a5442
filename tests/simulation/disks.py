"""The images that simulated nodes have written. One folder is shared, and the others are not."""

from torsion.model.resource_request import Mechanism
from torsion.model.run import Ending, Image, RunEnd, RunPaths, Usage
from torsion.pbs.ids import format_id

SHARED, LOCAL = "/shared", "/scratch"


class Disks:
    def __init__(self):
        self.images = set()

    def write(self, node, order, name, used_s, *, final):
        wanted = order.checkpointing
        image = Image(
            *(wanted.mechanism, "alice", wanted.folder, b"/folder", name),
            digest=b"" if wanted.mechanism is Mechanism.SIGNAL else b"digest",
            at=0,
            usage=Usage(used_s),
            node=node,
            session=1,
            start_count=order.start_count,
            final=final,
            paths=RunPaths(b"", b"", b"", b""),
            outputs={},
        )
        self.images.add((*_place(node, wanted.folder, _job_id(order)), name))
        return image

    def why_unusable(self, node, order):
        image = order.origin
        at_home = (*_place(image.node, image.base, _job_id(order)), image.name) in self.images
        if not at_home:
            return RunEnd(Ending.UNRESTORED, "it is gone")
        if image.digest and _place(node, image.base, "") != _place(image.node, image.base, ""):
            return RunEnd(Ending.IMAGE_UNSEEN, "it is not here")
        return None

    def purge(self, litter):
        place = _place(litter.node, litter.folder, litter.job_id)
        self.images -= {it for it in self.images if it[:3] == place and litter.name in ("", it[3])}


def _place(node, base, job_id):
    return "" if base == SHARED.encode() else node, base, job_id


def _job_id(order):
    return format_id(order.run.number, order.server, order.element)
