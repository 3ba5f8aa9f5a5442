"""The steps that a checkpoint worker takes to make an image, or to restore a run from one.

An image is assembled and unpacked in a scratch directory that belongs to the daemon. Every path
that the job's owner could change is used with only the owner's rights.
"""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from torsion.pbs.escaping import describe_error, one_line
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.shepherd.checkpoint import image_file, image_paths, job_files, open_files, worker
from torsion.shepherd.checkpoint.criu import Criu, summarize_log
from torsion.shepherd.checkpoint.open_files import RecordedFile
from torsion.shepherd.checkpoint.worker import CheckpointFailure, ImageMissing, SendResult
from torsion.shepherd.executor import Executor
from torsion.shepherd.job.prologue_epilogue import hook_variables
from torsion.shepherd.job.start_script import checkpoint_script_arguments
from torsion.shepherd.messages import ExecutorState
from torsion.shepherd.records import Image, Mechanism, RunPaths, Usage
from torsion.shepherd.run_order import CheckpointMethod, LaunchSpec, RunOrder
from torsion.system import namespaces, processes
from torsion.system.clock import boot_clock
from torsion.system.files import remove_tree, sync_directory, sync_file
from torsion.system.switch_user import ProcessOwner

# Files in the scratch directory.
_MANIFEST = b"manifest"
_TMPDIR_IDENTITY = b"pinned"  # Written before TMPDIR is taken from its owner.


class _Manifest(NamedTuple):
    """What a CRIU image holds about the job besides criu's own files."""

    leader: int
    last_pid: int
    gids: list[int]
    open_files: list[RecordedFile]


class DumpRestore:
    """The steps of one checkpoint or restore. All but `in_place_image` must run in a worker."""

    def __init__(
        self, spec: LaunchSpec, order: RunOrder, method: CheckpointMethod, executor: Executor
    ) -> None:
        owner = ProcessOwner.of(executor.pid)
        if owner is None:
            raise CheckpointFailure("the job has ended")
        self._spec = spec
        self._order = order
        self._method = method
        self._executor = executor
        self._owner = owner
        self._scratch = order.scratch_directory
        base = method.base or method.default_base
        self._image_directory = image_paths.image_directory(base, order.job_id)

    def make_image_directory(self) -> None:
        """Makes the job's directory for images. It may fail, so call it before touching the job."""
        owner, directory = self._owner, self._image_directory
        base = os.path.dirname(directory)
        if not self._method.base and not os.path.isdir(base):
            os.makedirs(base, 0o700, exist_ok=True)
            os.chown(base, owner.uid, -1)
        try:
            with owner.acting():
                if not os.path.isdir(directory):
                    os.makedirs(directory, 0o700, exist_ok=True)
                    with suppress(PermissionError):
                        sync_directory(base)
                if os.stat(directory).st_uid != owner.uid and owner.uid != 0:
                    raise CheckpointFailure(f"{one_line(directory)} belongs to another user")
        except OSError as error:
            note = f"cannot make a directory for its image: {describe_error(error)}"
            raise CheckpointFailure(note) from None

    def dump(self, state: ExecutorState, name: str, stop: bool, send_result: SendResult) -> None:
        """Takes an image with CRIU. The result is the Image."""
        self.make_image_directory()
        criu = Criu(self._method, self._scratch, self._executor.pid)
        with self._scratch_directory():
            with criu.dumped(state.leader, stop=stop):
                with open(os.path.join(self._scratch, _MANIFEST), "wb") as file:
                    file.write(pack(criu.call_in_namespaces(lambda: self._make_manifest(state))))
                image = self._new_image(state, name, final=stop)
                job_files.gather(state, self._order, self._owner)
                if stop:  # The job may be killed only when its image is safe.
                    send_result(self._store(image))
            if not stop:  # The job runs on while its image is written.
                send_result(self._store(image))

    def run_checkpoint_script(self, state: ExecutorState, name: str, stop: bool) -> None:
        """Runs the site's checkpoint script as the owner, in the directory for the images."""
        self.make_image_directory()
        account, directory = self._executor.account, self._image_directory
        assert account is not None
        signal_number = signal.SIGTERM if stop else 0
        arguments = [
            self._method.programs[0],
            *checkpoint_script_arguments(
                state.leader, self._order.job_id, account, directory, name
            ),
            b"%d" % signal_number,
            b"%d" % self._method.depth,
        ]
        variables = hook_variables(self._spec, self._order)

        def prepare() -> None:
            self._owner.become()
            os.chdir(directory)

        with self._scratch_directory():
            log_path = os.path.join(self._scratch, b"log")
            pid = os.fork()
            if pid == 0:
                worker.exec_with_log(arguments, variables, log_path, prepare)
            _, wait_status = os.waitpid(pid, 0)
            if code := os.waitstatus_to_exitcode(wait_status):
                summary = summarize_log(log_path)
                raise CheckpointFailure(f"the checkpoint_script exited with {code}: {summary}")
        with self._owner.acting():
            _sync_tree(directory)

    def store_files(
        self, state: ExecutorState, name: str, stop: bool, send_result: SendResult
    ) -> None:
        """Stores TMPDIR and the output of a job whose own state is saved by other means.

        The result is the Image.
        """
        image = self._new_image(state, name, final=stop)
        with self._scratch_directory():
            has_files = job_files.gather(state, self._order, self._owner)
            image = self._store(image)
        send_result(image if has_files else image._replace(digest=b""))

    def in_place_image(self, state: ExecutorState, name: str) -> Image:
        """Returns the image of a job that has exited, and whose files could not be stored."""
        outputs = {key: (path, job_files.UNKNOWN_SIZE) for key, path in state.outputs.items()}
        return self._image_with_outputs(state, name, outputs, final=True)._replace(in_place=True)

    def remove_failed_image(self, name: str) -> None:
        self.remove_unfinished_image()
        with self._owner.acting():
            image_paths.remove_image(self._image_directory, name.encode())
            with suppress(OSError):
                os.rmdir(self._image_directory)

    def remove_unfinished_image(self) -> None:
        """Removes the temporary files of a checkpoint that failed."""
        remove_tree(self._scratch)
        with self._owner.acting():
            image_paths.remove_image(self._image_directory, image_paths.UNFINISHED_NAME)

    def restore(self, image: Image, tmpdir: bytes, send_result: SendResult) -> None:
        """Puts the job's files back, and with CRIU also its processes.

        The result is the pid of the restored script, or 0 if the script must be started again.
        """
        self._require_programs(image.mechanism)
        with self._scratch_directory():
            if image.digest:
                image_file.unpack_into(self._scratch, _image_path(image), image.digest, self._owner)
            elif image.mechanism is Mechanism.SCRIPTS:
                with self._owner.acting():
                    if not os.path.isdir(image.directory):
                        raise ImageMissing(f"there is no directory {one_line(image.directory)}")
            if image.mechanism is Mechanism.CRIU:
                send_result(self._restore_with_criu(image, tmpdir))
            else:
                job_files.put_back(image, self._spec, self._order, tmpdir, self._owner)
                send_result(0)

    def clean_up_after_restore(self, tmpdir: bytes) -> None:
        """Undoes a restore that failed. Its worker may have been killed while TMPDIR was root's."""
        with suppress(OSError), open(os.path.join(self._scratch, _TMPDIR_IDENTITY), "rb") as file:
            descriptor = _open_directory(tmpdir)
            if _identity(descriptor) == file.read():
                os.fchown(descriptor, self._owner.uid, -1)
        remove_tree(self._scratch)

    def _make_manifest(self, state: ExecutorState) -> _Manifest:
        """Checks and describes the job's processes. It runs in the job's namespaces."""
        owner = self._owner
        pids = open_files.process_tree_pids(state.leader)
        open_files.check_safe_to_dump(pids, state.tmpdir, owner)
        files = open_files.record(pids, state.tmpdir, owner)
        return _Manifest(state.leader, namespaces.last_pid(), [owner.gid, *owner.groups], files)

    def _read_manifest(self) -> _Manifest:
        with open(os.path.join(self._scratch, _MANIFEST), "rb") as file:
            leader, last_pid, gids, files = unpack(file.read())
        return _Manifest(leader, last_pid, gids, [RecordedFile(*fields) for fields in files])

    def _require_programs(self, mechanism: Mechanism) -> None:
        if len(self._method.programs) < 2 and mechanism is not Mechanism.SIGNAL:
            lacking = "working CRIU" if mechanism is Mechanism.CRIU else "restart_script"
            raise CheckpointFailure(f"the node has no {lacking} any more")
        if mechanism is Mechanism.SCRIPTS:
            with self._owner.acting():
                os.stat(self._method.programs[1])

    def _restore_with_criu(self, image: Image, tmpdir: bytes) -> int:
        owner, cgroup = self._owner, self._executor.cgroup
        manifest = self._read_manifest()
        lost_gids = set(manifest.gids) - {owner.gid, *owner.groups}
        if lost_gids and owner.uid != 0:
            raise CheckpointFailure(f"its owner is no longer in the group with id {min(lost_gids)}")
        open_files.truncate_to_recorded_sizes(manifest.open_files, owner)
        job_files.put_back(image, self._spec, self._order, tmpdir, owner)
        criu = Criu(self._method, self._scratch, self._executor.pid)

        def confine_criu() -> None:
            """Gives criu the cgroup and the CPUs that the restored processes must inherit."""
            if cgroup:
                cgroup.enter()
            processes.pin_to_cpus(self._order.cpus)

        def check_restored_processes() -> None:
            pids = open_files.process_tree_pids(manifest.leader)
            open_files.check_owner_may_open(pids, criu.log_path, owner)
            namespaces.set_last_pid(manifest.last_pid)

        with self._taken_from_owner(tmpdir) as give_back, criu.restored(confine_criu):
            give_back()
            criu.call_in_namespaces(check_restored_processes)
        return manifest.leader

    @contextmanager
    def _taken_from_owner(self, tmpdir: bytes) -> Iterator[Callable[[], None]]:
        """Makes TMPDIR root's, so that its owner cannot put a link in its place during a restore.

        The block may give the directory back early, by calling the function that it gets.
        """
        descriptor = _open_directory(tmpdir)

        def give_back() -> None:
            os.fchown(descriptor, self._owner.uid, -1)

        if os.fstat(descriptor).st_uid != self._owner.uid:
            raise CheckpointFailure("its TMPDIR has been replaced")
        with open(os.path.join(self._scratch, _TMPDIR_IDENTITY), "wb") as file:
            file.write(_identity(descriptor))
        os.fchown(descriptor, 0, -1)
        try:
            if not os.path.samestat(os.fstat(descriptor), os.lstat(tmpdir)):
                raise CheckpointFailure("its TMPDIR has been replaced")
            yield give_back
        finally:
            give_back()

    def _new_image(self, state: ExecutorState, name: str, *, final: bool) -> Image:
        outputs = job_files.measure_output(state, self._order, self._owner)
        return self._image_with_outputs(state, name, outputs, final=final)

    def _image_with_outputs(
        self, state: ExecutorState, name: str, outputs: dict[str, tuple[bytes, int]], *, final: bool
    ) -> Image:
        order = self._order
        return Image(
            mechanism=self._method.mechanism,
            user=self._spec.user,
            base=self._method.base,
            directory=self._image_directory,
            name=name,
            digest=b"",
            at=time.time(),
            usage=Usage(self._executor.progress.used_s(boot_clock())),
            node=self._spec.first_node,
            session=state.leader,
            start_count=order.start_count,
            final=final,
            paths=RunPaths(order.script_path, order.node_file, state.tmpdir, order.spool_stem),
            outputs=outputs,
        )

    def _store(self, image: Image) -> Image:
        """Writes the image's file from the scratch directory, and adds the file's digest."""
        digest = image_file.store(self._scratch, _image_path(image), self._owner)
        return image._replace(digest=digest)

    @contextmanager
    def _scratch_directory(self) -> Iterator[None]:
        os.mkdir(self._scratch, 0o700)
        try:
            yield
        finally:
            remove_tree(self._scratch)


def _image_path(image: Image) -> bytes:
    name = image.name.encode()
    if image.mechanism is Mechanism.SCRIPTS:
        name += image_paths.SUFFIX_BESIDE_SCRIPTS
    return os.path.join(image.directory, name)


def _sync_tree(top: bytes) -> None:
    for directory, _, names in os.walk(top):
        for name in names:
            with suppress(PermissionError, FileNotFoundError):
                sync_file(os.path.join(directory, name))
        sync_directory(directory)


def _open_directory(path: bytes) -> int:
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _identity(descriptor: int) -> bytes:
    status = os.fstat(descriptor)
    return b"%d %d" % (status.st_dev, status.st_ino)
