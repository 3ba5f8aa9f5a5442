"""Models the disks that hold checkpoint images.

All nodes see the same files in one directory. Every other directory is local to its node.
"""

from typing import NamedTuple

from torsion.model.checkpoint import PendingDeletion
from torsion.model.resource_request import Mechanism
from torsion.model.run import Ending, Image, RunEnd, RunPaths, Usage
from torsion.pbs.ids import format_id
from torsion.protocol.node_messages import Start

SHARED_DIRECTORY = "/shared"
LOCAL_DIRECTORY = "/scratch"


class ImageFile(NamedTuple):
    disk: str
    base_directory: bytes
    job_id: str
    name: str


class ImageDisks:
    """The images that the nodes have written, and have not yet deleted."""

    def __init__(self):
        self.files: set[ImageFile] = set()

    def write(self, node_name, order: Start, image_name, used_s, *, final) -> Image:
        options = order.checkpointing
        disk = _disk(node_name, options.directory)
        self.files.add(ImageFile(disk, options.directory, _job_id(order), image_name))
        return Image(
            options.mechanism,
            "alice",
            options.directory,
            b"/folder",
            image_name,
            digest=b"" if options.mechanism is Mechanism.SIGNAL else b"digest",
            at=0,
            usage=Usage(used_s),
            node=node_name,
            session=1,
            start_count=order.start_count,
            final=final,
            paths=RunPaths(b"", b"", b"", b""),
            outputs={},
        )

    def restore_failure(self, node_name, order: Start) -> RunEnd | None:
        """Returns how the run ends if the node cannot read the order's image, or else None."""
        image = order.origin
        disk = _disk(image.node, image.base)
        if ImageFile(disk, image.base, _job_id(order), image.name) not in self.files:
            return RunEnd(Ending.UNRESTORED, "it is gone")
        if image.digest and _disk(node_name, image.base) != disk:
            return RunEnd(Ending.IMAGE_UNSEEN, "it is not here")
        return None

    def delete(self, deletion: PendingDeletion):
        """Deletes the image that is named, or all of the job's images if none is."""
        place = (_disk(deletion.node, deletion.directory), deletion.directory, deletion.job_id)
        self.files -= {
            file
            for file in self.files
            if (file.disk, file.base_directory, file.job_id) == place
            and deletion.name in ("", file.name)
        }


def _disk(node_name, base_directory):
    """Returns the name of the node that owns the directory, or "" if the directory is shared."""
    return "" if base_directory == SHARED_DIRECTORY.encode() else node_name


def _job_id(order: Start):
    return format_id(order.run.number, order.server, order.element)
