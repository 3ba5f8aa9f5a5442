"""Where one host keeps its state. Commands import this, so it uses the standard library alone."""

import os

SYSTEM_HOME = "/var/spool/torsion"


def host_name() -> str:
    return os.uname().nodename


class StateDirectory:
    def __init__(self, path: str) -> None:
        self.path = path = os.path.abspath(path)
        self.host_file = f"{path}/host"
        self.roles_file = f"{path}/roles"
        self.stopped_file = f"{path}/stopped"
        self.boot_file = f"{path}/at-boot"
        self.lifecycle_lock = f"{path}/lifecycle.lock"
        # Outside server_priv, so that it outlasts the loss of that folder.
        self.high_water = f"{path}/high-water.json"
        self.commands = f"{path}/bin"
        self.client_socket = f"{path}/server.sock"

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

        self.mom_priv = f"{path}/mom_priv"
        self.mom_lock = f"{self.mom_priv}/mom.lock"
        self.shepherd_socket = f"{self.mom_priv}/shepherds.sock"
        self.control_socket = f"{self.mom_priv}/momctl.sock"
        self.journal = f"{self.mom_priv}/journal"
        self.membership = f"{self.mom_priv}/membership.json"
        self.host_identity = f"{self.mom_priv}/identity.pem"
        self.pam_rules = f"{self.mom_priv}/pam.d"
        self.scripts = f"{self.mom_priv}/jobs"
        self.node_files = f"{path}/aux"
        self.undelivered = f"{path}/undelivered"
        self.images = f"{path}/checkpoint"
        self.criu_gate = f"{self.mom_priv}/criu-gate"
        self.mom_logs = f"{path}/mom_logs"

    @classmethod
    def find(cls) -> "StateDirectory":
        if chosen := os.environ.get("TORSION_HOME"):
            return cls(chosen)
        if os.path.exists(f"{SYSTEM_HOME}/host"):
            return cls(SYSTEM_HOME)
        # Not XDG_STATE_HOME: cron and ssh commands rarely have it, and must find the same cluster.
        return cls(os.path.expanduser(f"~/.local/state/torsion/{host_name()}"))

    def roles(self) -> list[str]:
        """Of "server", "node" and "login", in a shared cluster. A personal cluster has none."""
        try:
            with open(self.roles_file) as file:
                return file.read().split()
        except (FileNotFoundError, NotADirectoryError):
            return []

    def front_daemon(self) -> str:
        """The one that commands on this host talk to."""
        roles = self.roles()
        return "pbs_mom" if roles and "server" not in roles else "pbs_server"

    def owning_host(self) -> str | None:
        """None if no cluster was ever started here."""
        try:
            with open(self.host_file, "rb") as file:
                return os.fsdecode(file.read()).strip() or None
        except (FileNotFoundError, NotADirectoryError):
            return None
