"""Runs the manual's shell examples, on one host or on the hosts that their prompts name."""

import re
from contextlib import contextmanager

from tests.support.hosts import Network

# A test inserts calls of these where a reader would be slow enough not to need them.
_WAITING_FUNCTIONS = """\
running() { until qstat -f $1 | grep -q session_id; do sleep 0.1; done; }
printed() { running $1; until [ -n "$(torsion logs $1)" ]; do sleep 0.1; done; }
"""
# `node1# COMMAND` is for root on node1, and `node1$ COMMAND` is for an ordinary user there.
_PROMPT = re.compile(r"([a-z][\w-]*)([#$]) +(.*)")


def run_script(shell, text):
    """Runs commands that must all succeed, and returns their output."""
    return shell.ok("bash", "-e", "-o", "pipefail", "-c", _WAITING_FUNCTIONS + text)


class ExampleHosts:
    """The hosts of a shared cluster. Each is created when an example first names it."""

    def __init__(self, network):
        self._network = network
        self._hosts = {}
        self._token = ""

    def host(self, name):
        if name not in self._hosts:
            self._hosts[name] = self._network.add_host(name)
        return self._hosts[name]

    def run_lines(self, text):
        """Runs each line where its prompt says, or else as root on `head`. Returns the output.

        `TOKEN` stands for the last token that was printed, and `ANOTHER_TOKEN` for a new one.
        """
        return "".join(self._run_line(line) for line in text.replace("\\\n", "").splitlines())

    def _run_line(self, line):
        match = _PROMPT.match(line)
        name, prompt, command = match.groups() if match else ("head", "#", line)
        if "ANOTHER_TOKEN" in command:
            self._token = self.host("head").root.ok("torsion", "token").strip()
        host = self.host(name)
        login = host.root if prompt == "#" else host.alice
        output = run_script(login, re.sub(r"\w*TOKEN", self._token, command))
        if output.startswith("torsion://"):
            self._token = output.strip()
        return output


@contextmanager
def example_hosts(directory):
    network = Network(directory)
    try:
        yield ExampleHosts(network)
    finally:
        network.destroy()
    network.check_no_faults()
