"""Runs a command for which every system call that came after Linux 3.10 is missing. For x86-64."""

import ctypes
import errno
import os
import struct
import sys

LAST_CALL = 313
LOAD, IF_GREATER, RETURN = 0x20, 0x25, 0x06
FAIL, ALLOW = 0x50000 | errno.ENOSYS, 0x7FFF0000
NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER = 38, 22, 2

steps = [
    (LOAD, 0, 0, 0),
    (IF_GREATER, 0, 1, LAST_CALL),
    (RETURN, 0, 0, FAIL),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, program = ctypes.CDLL(None).prctl, struct.pack("HP", len(steps), ctypes.addressof(code))
if prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) or prctl(SET_SECCOMP, FILTER, program, 0, 0):
    sys.exit("no seccomp")
os.execvp(sys.argv[1], sys.argv[1:])
