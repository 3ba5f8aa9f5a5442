"""A terminal at which a user types."""

import os
import select
import termios

import pytest

from tests.support.shell import wait_until


class Terminal:
    """A pseudo-terminal with a command running on it."""

    def __init__(self, login, *words, command=("qsub", "-I"), **options):
        self.master, slave = os.openpty()
        termios.tcsetwinsize(slave, (30, 100))
        self.modes = termios.tcgetattr(slave)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        self.process = login.spawn("setsid", "--ctty", *command, *words, **streams, **options)
        os.close(slave)
        self.unread = ""

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, text):
        def seen():
            while text not in self.unread and select.select([self.master], [], [], 0)[0]:
                self.unread += os.read(self.master, 65536).decode()
            return text in self.unread

        try:
            wait_until(seen, text)
        except (AssertionError, OSError):
            pytest.fail(f"{text!r} is not in {self.unread!r}")
        self.unread = self.unread.partition(text)[2]
