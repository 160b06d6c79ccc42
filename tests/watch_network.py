"""Inside a new network namespace: bring loopback up, run a command, and record its network activity.

Usage: watch_network.py REPORT COMMAND... The namespace has no route, so the kernel counts every attempt to
reach another host, and none can succeed.
"""

import fcntl
import json
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

SET_INTERFACE_FLAGS, UP_AND_RUNNING, LISTENING = 0x8914, 0x41, "0A"


def read_proc_table(name):
    path = Path("/proc/net", name)
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def iterate_listening_addresses():
    for fields in read_proc_table("tcp")[1:] + read_proc_table("tcp6")[1:]:
        if fields[3] == LISTENING:
            words = bytes.fromhex(fields[1].split(":")[0])
            packed = b"".join(words[start : start + 4][::-1] for start in range(0, len(words), 4))
            yield socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)


def read_counters():
    table = read_proc_table("snmp")
    pairs = zip(table[0::2], table[1::2], strict=True)
    counters = {
        names[0][:-1] + name: value for names, values in pairs for name, value in zip(names, values, strict=True)
    }
    counters |= dict(read_proc_table("snmp6"))
    return {name: int(counters.get(name, 0)) for name in ("IpOutNoRoutes", "Ip6OutNoRoutes", "UdpOutDatagrams")}


if __name__ == "__main__":
    fcntl.ioctl(socket.socket(), SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP_AND_RUNNING))
    command, addresses = subprocess.Popen(sys.argv[2:]), set()
    while command.poll() is None:
        addresses.update(iterate_listening_addresses())
        time.sleep(0.1)
    Path(sys.argv[1]).write_text(json.dumps({"listeners": sorted(addresses), "counters": read_counters()}))
    sys.exit(command.returncode)
