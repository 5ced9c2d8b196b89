"""A filter for the system calls that would get round the namespaces or the limits, in classic BPF."""

import errno
import platform
import struct

from esopt.errors import EsoptError

MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # AUDIT_ARCH_*. The pairs of numbers below follow this order.
REFUSED = {
    # A new user namespace could mount a disk of any size. The flags of clone3 cannot be read, and libc does without.
    "unshare": (272, 97),
    "clone3": (435, 435),
    # Memory that belongs to no process.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # The user's keyring, which may hold Kerberos tickets.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Slowing the supervisor down.
    "setpriority": (141, 140),
    "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
    # Calls that this filter would not see.
    "io_uring_setup": (425, 425),
}
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
NUMBER, MACHINE, FIRST_ARGUMENT = 0, 4, 16  # offsets in struct seccomp_data
ALLOW, REFUSE = 0x7FFF0000, 0x00050000 | errno.ENOSYS
CLONE_NEWUSER, X32_CALL, AF_VSOCK = 0x10000000, 0x40000000, 40
REFUSED_BY_FIRST_ARGUMENT = {
    "clone": ((56, 220), IF_ANY_BIT, CLONE_NEWUSER),
    "prlimit64": ((302, 261), IF_EQUAL, 1),  # the supervisor's limits
    "socket": ((41, 198), IF_EQUAL, AF_VSOCK),  # to a hypervisor, past the network namespace
}


def program() -> bytes:
    if (machine := platform.machine()) not in MACHINES:
        raise EsoptError(f"The sandbox runs on {' and '.join(MACHINES)}, not on {machine}.")
    column = list(MACHINES).index(machine)
    # An instruction is (operation, instructions to skip if true, to skip if false, value).
    refuse, allow = (RETURN, 0, 0, REFUSE), (RETURN, 0, 0, ALLOW)
    code = [(LOAD, 0, 0, MACHINE), (IF_EQUAL, 1, 0, MACHINES[machine]), refuse]
    code += [(LOAD, 0, 0, NUMBER), (IF_ANY_BIT, 0, 1, X32_CALL), refuse]
    for numbers in REFUSED.values():
        code += [(IF_EQUAL, 0, 1, numbers[column]), refuse]
    for numbers, test, value in REFUSED_BY_FIRST_ARGUMENT.values():
        code += [(IF_EQUAL, 0, 4, numbers[column]), (LOAD, 0, 0, FIRST_ARGUMENT), (test, 0, 1, value), refuse, allow]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*code, allow])
