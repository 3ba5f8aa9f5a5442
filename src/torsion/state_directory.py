"""The state directory (TORSION_HOME), and the path of each file that a host keeps in it.

Every command imports this module, so it imports nothing but `os`.
"""

import os

SYSTEM_STATE_DIRECTORY = "/var/spool/torsion"


def host_name() -> str:
    return os.uname().nodename


class StateDirectory:
    """The paths within one host's state directory. Creating an instance touches no file."""

    def __init__(self, path: str) -> None:
        path = os.path.abspath(path)
        self.path = path
        self.host_file = f"{path}/host"  # Names the host that owns this directory.
        self.roles_file = f"{path}/roles"
        self.stopped_file = f"{path}/stopped"  # Exists after the daemons were stopped on purpose.
        self.boot_file = f"{path}/at-boot"  # Says how the daemons are started at boot.
        self.lifecycle_lock = f"{path}/lifecycle.lock"  # Held by `torsion up`, `down` and the like.
        # The next job number is kept outside server_priv, so that it survives that directory.
        self.high_water = f"{path}/high-water.json"
        self.commands = f"{path}/bin"  # Torsion's commands, for jobs to use.
        self.client_socket = f"{path}/server.sock"

        # The files of pbs_server.
        self.server_priv = f"{path}/server_priv"
        self.server_lock = f"{self.server_priv}/server.lock"
        self.node_socket = f"{self.server_priv}/nodes.sock"
        self.listen_file = f"{self.server_priv}/listen"
        self.server_identity = f"{self.server_priv}/identity.pem"
        self.store = f"{self.server_priv}/store.db"
        self.store_location = f"{self.server_priv}/postgresql.json"
        self.peer_identity = f"{self.server_priv}/peer.pem"
        self.peers = f"{self.server_priv}/peers"
        self.revocations = f"{self.server_priv}/revocations"
        self.backups = f"{self.server_priv}/backups"
        self.store_fault = f"{self.server_priv}/store-fault.json"
        self.accounting = f"{self.server_priv}/accounting"
        self.server_logs = f"{path}/server_logs"

        # The files of pbs_mom and its jobs.
        self.mom_priv = f"{path}/mom_priv"
        self.mom_lock = f"{self.mom_priv}/mom.lock"
        self.shepherd_socket = f"{self.mom_priv}/shepherds.sock"
        self.control_socket = f"{self.mom_priv}/momctl.sock"
        self.journal = f"{self.mom_priv}/journal"
        self.membership = f"{self.mom_priv}/membership.json"
        self.host_identity = f"{self.mom_priv}/identity.pem"
        self.pam_rules = f"{self.mom_priv}/pam.d"
        self.scripts = f"{self.mom_priv}/jobs"  # The scripts of running jobs.
        self.node_files = f"{path}/aux"  # The files that PBS_NODEFILE names.
        self.undelivered = f"{path}/undelivered"  # The default spool.
        self.images = f"{path}/checkpoint"
        self.criu_gate = f"{self.mom_priv}/criu-gate"  # The script that CRIU runs at each stage.
        self.mom_logs = f"{path}/mom_logs"

    @classmethod
    def find(cls) -> "StateDirectory":
        """Returns TORSION_HOME if it is set, else the system's cluster, else the user's own."""
        if configured := os.environ.get("TORSION_HOME"):
            return cls(configured)
        if os.path.exists(f"{SYSTEM_STATE_DIRECTORY}/host"):
            return cls(SYSTEM_STATE_DIRECTORY)
        # XDG_STATE_HOME is ignored, because commands that cron or ssh runs rarely have it, and they
        # must find the same cluster.
        return cls(os.path.expanduser(f"~/.local/state/torsion/{host_name()}"))

    def roles(self) -> list[str]:
        """Returns which of "server", "node" and "login" this host is in a shared cluster.

        The list is empty for a personal cluster.
        """
        try:
            with open(self.roles_file) as file:
                return file.read().split()
        except (FileNotFoundError, NotADirectoryError):
            return []

    def front_daemon(self) -> str:
        """Returns the name of the daemon that commands on this host connect to."""
        roles = self.roles()
        return "pbs_mom" if roles and "server" not in roles else "pbs_server"

    def owning_host(self) -> str | None:
        """Returns the host that owns this directory, or None if it has never held a cluster."""
        try:
            with open(self.host_file, "rb") as file:
                return os.fsdecode(file.read()).strip() or None
        except (FileNotFoundError, NotADirectoryError):
            return None
