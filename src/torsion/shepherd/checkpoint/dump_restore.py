"""What a clerk does to take an image, or to bring one back, with each mechanism."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from torsion.pbs.escaping import describe_error, one_line
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.shepherd import untyped_messages as messages
from torsion.shepherd.checkpoint import (
    image_file,
    image_paths,
    job_files,
    open_files,
    worker,
)
from torsion.shepherd.checkpoint.criu import Criu, summarize_errors
from torsion.shepherd.checkpoint.open_files import RecordedFile
from torsion.shepherd.checkpoint.worker import CheckpointFailure, ImageMissing, JobOwner
from torsion.shepherd.executor import Executor
from torsion.shepherd.job import prologue_epilogue
from torsion.shepherd.job.start_script import site_arguments
from torsion.shepherd.records import Image, RunPaths, Usage
from torsion.shepherd.run_order import (
    CheckpointMethod,
    LaunchSpec,
    RunOrder,
)
from torsion.shepherd.untyped_messages import ExecutorState
from torsion.system import namespaces, processes
from torsion.system.clock import boot_clock
from torsion.system.files import remove_tree, sync_directory

Deliver = Callable[[object], None]
_MANIFEST, _PINNED = b"manifest", b"pinned"


class DumpRestore:
    def __init__(
        self, template: LaunchSpec, task: RunOrder, method: CheckpointMethod, deputy: Executor
    ) -> None:
        self._template, self._task, self._method, self._deputy = template, task, method, deputy
        self._owner = JobOwner.of(deputy.pid)
        self._node = template.first_node
        base = method.base or method.default_base
        self._folder = image_paths.image_directory(base, task.job_id)

    def make_folder(self) -> None:
        """Before the job is disturbed, in case it cannot be written."""
        owner, base = self._owner, os.path.dirname(self._folder)
        if not self._method.base and not os.path.isdir(base):
            os.makedirs(base, 0o700, exist_ok=True)
            os.chown(base, owner.uid, -1)
        try:
            with owner.acting():
                if not os.path.isdir(self._folder):
                    os.makedirs(self._folder, 0o700, exist_ok=True)
                    with suppress(PermissionError):
                        sync_directory(base)
                if os.stat(self._folder).st_uid != owner.uid and owner.uid:
                    raise CheckpointFailure(f"{one_line(self._folder)} belongs to another user")
        except OSError as error:
            raise CheckpointFailure(
                f"cannot make a folder for its image: {describe_error(error)}"
            ) from None

    def dump(self, holdings: ExecutorState, name: str, stop: bool, deliver: Deliver) -> None:
        self.make_folder()
        scratch, owner = self._task.scratch_directory, self._owner
        criu = Criu(self._method, scratch, self._deputy.pid)

        def survey() -> object:
            pids = open_files.family(holdings.leader)
            open_files.check_harmless(pids, holdings.tmpdir, owner)
            files = open_files.record(pids, (holdings.tmpdir + b"/",), owner)
            return holdings.leader, namespaces.last_pid(), [owner.gid, *owner.groups], files

        with self._scratch():
            with criu.dumped(holdings.leader, stop=stop):
                with open(os.path.join(scratch, _MANIFEST), "wb") as file:
                    file.write(pack(criu.inside(survey)))
                image = self._describe(holdings, name, stop)
                job_files.gather(holdings, self._task, owner)
                if stop:  # Only then may it be killed.
                    deliver(self._stored(image))
            if not stop:
                deliver(self._stored(image))

    def run_script(self, holdings: ExecutorState, name: str, stop: bool) -> None:
        """As the owner, in the image's folder."""
        self.make_folder()
        task, method, account = self._task, self._method, self._deputy.account
        assert account is not None
        facts = site_arguments(holdings.leader, task, account, self._folder, name)
        arguments = [
            method.programs[0],
            *facts,
            b"%d" % (signal.SIGTERM * stop),
            b"%d" % method.depth,
        ]

        def enter() -> None:
            self._owner.become()
            os.chdir(self._folder)

        with self._scratch():
            log = os.path.join(task.scratch_directory, b"log")
            if (pid := os.fork()) == 0:
                worker.run_program(
                    arguments, prologue_epilogue.variables(self._template, task), log, enter
                )
            if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
                with open(log, "rb") as file:
                    said = summarize_errors(file.read(1 << 20))
                raise CheckpointFailure(f"the checkpoint_script exited with {code}: {said}")
        with self._owner.acting():
            for folder, _, names in os.walk(self._folder):
                for entry in names:
                    with suppress(PermissionError, FileNotFoundError):
                        job_files.sync(os.path.join(folder, entry))
                sync_directory(folder)

    def pack_files(self, holdings: ExecutorState, name: str, stop: bool, deliver: Deliver) -> None:
        """For a job whose own state is saved by other means."""
        image = self._describe(holdings, name, stop)
        with self._scratch():
            needed = job_files.gather(holdings, self._task, self._owner)
            image = self._stored(image)
        deliver(image if needed else image._replace(digest=b""))

    def in_place(self, holdings: ExecutorState, name: str) -> Image:
        """For a job that has exited, and whose files cannot be stored."""
        outputs = {key: (path, job_files.UNKNOWN) for key, path in holdings.outputs.items()}
        return self._image(holdings, name, True, outputs)._replace(in_place=True)

    def clear_up(self, name: str) -> None:
        """After a failure."""
        self.clear_up_draft()
        with self._owner.acting():
            image_paths.remove_image(self._folder, name.encode())
            with suppress(OSError):
                os.rmdir(self._folder)

    def clear_up_draft(self) -> None:
        remove_tree(self._task.scratch_directory)
        with self._owner.acting():
            image_paths.remove_image(self._folder, image_paths.UNFINISHED)

    def abandon_restore(self, tmpdir: bytes) -> None:
        """The clerk that tried it may have been killed while TMPDIR was root's."""
        scratch = self._task.scratch_directory
        with suppress(OSError), open(os.path.join(scratch, _PINNED), "rb") as file:
            descriptor = _open_folder(tmpdir)
            if _identity(descriptor) == file.read():
                os.fchown(descriptor, self._owner.uid, -1)
        remove_tree(scratch)

    def bring_back(self, image: Image, tmpdir: bytes, deliver: Deliver) -> None:
        """Delivers the pid of the job's script, if it has been restored too."""
        task, owner = self._task, self._owner
        if len(self._method.programs) < 2 and image.mechanism != messages.OWN_SIGNAL:
            lacking = "working CRIU" if image.mechanism == messages.CRIU else "restart_script"
            raise CheckpointFailure(f"the node has no {lacking} any more")
        if image.mechanism == messages.SCRIPTS:
            with owner.acting():
                os.stat(self._method.programs[1])
        with self._scratch():
            if image.digest:
                image_file.fetch(_path(image), image.digest, task.scratch_directory, owner)
            elif image.mechanism == messages.SCRIPTS:
                with owner.acting():
                    if not os.path.isdir(image.folder):
                        raise ImageMissing(f"there is no folder {one_line(image.folder)}")
            if image.mechanism != messages.CRIU:
                job_files.put_back(image, task, tmpdir, self._node, owner, self._template.umask)
                deliver(0)
            else:
                deliver(self._restore(image, tmpdir))

    def _restore(self, image: Image, tmpdir: bytes) -> int:
        task, owner, cgroup = self._task, self._owner, self._deputy.cgroup
        with open(os.path.join(task.scratch_directory, _MANIFEST), "rb") as file:
            leader, last_pid, groups, files = unpack(file.read())
        if owner.uid and (left := set(groups) - {owner.gid, *owner.groups}):
            raise CheckpointFailure(f"its owner is no longer in the group with id {min(left)}")
        open_files.rewind([RecordedFile(*it) for it in files], owner)
        job_files.put_back(image, task, tmpdir, self._node, owner, self._template.umask)

        def join_the_job() -> None:
            if cgroup:
                cgroup.enter()
            processes.pin(task.cpus)

        def check() -> None:
            open_files.check_rights(open_files.family(leader), criu.log, owner)
            namespaces.set_last_pid(last_pid)

        criu = Criu(self._method, task.scratch_directory, self._deputy.pid)
        with _pinned(tmpdir, task.scratch_directory, owner) as release, criu.restored(join_the_job):
            release()
            criu.inside(check)
        return int(leader)

    def _describe(self, holdings: ExecutorState, name: str, final: bool) -> Image:
        outputs = job_files.measure(holdings, self._task, self._owner)
        return self._image(holdings, name, final, outputs)

    def _image(
        self, holdings: ExecutorState, name: str, final: bool, outputs: dict[str, tuple[bytes, int]]
    ) -> Image:
        task, method = self._task, self._method
        return Image(
            *(method.mechanism, self._template.user, method.base, self._folder, name),
            digest=b"",
            at=time.time(),
            usage=Usage(self._deputy.board.used_s(boot_clock()), 0.0, 0, 0),
            node=self._node,
            session=holdings.leader,
            start_count=task.start_count,
            final=final,
            paths=RunPaths(
                task.script_path,
                task.node_file,
                holdings.tmpdir,
                task.spool_stem,
            ),
            outputs=outputs,
        )

    def _stored(self, image: Image) -> Image:
        return image._replace(
            digest=image_file.store(self._task.scratch_directory, _path(image), self._owner)
        )

    @contextmanager
    def _scratch(self) -> Iterator[None]:
        os.mkdir(self._task.scratch_directory, 0o700)
        try:
            yield
        finally:
            remove_tree(self._task.scratch_directory)


def _path(image: Image) -> bytes:
    suffix = image_paths.BESIDE_SCRIPTS * (image.mechanism == messages.SCRIPTS)
    return os.path.join(image.folder, image.name.encode() + suffix)


@contextmanager
def _pinned(tmpdir: bytes, scratch: bytes, owner: JobOwner) -> Iterator[Callable[[], None]]:
    """While TMPDIR is root's, its owner cannot put a link in its place."""
    descriptor = _open_folder(tmpdir)

    def release() -> None:
        os.fchown(descriptor, owner.uid, -1)

    if os.fstat(descriptor).st_uid != owner.uid:
        raise CheckpointFailure("its TMPDIR has been replaced")
    with open(os.path.join(scratch, _PINNED), "wb") as file:
        file.write(_identity(descriptor))
    os.fchown(descriptor, 0, -1)
    try:
        if not os.path.samestat(os.fstat(descriptor), os.lstat(tmpdir)):
            raise CheckpointFailure("its TMPDIR has been replaced")
        yield release
    finally:
        release()


def _open_folder(path: bytes) -> int:
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _identity(descriptor: int) -> bytes:
    status = os.fstat(descriptor)
    return b"%d %d" % (status.st_dev, status.st_ino)
