"""Two hosts on this machine: network namespaces with a wire between them, and no way out."""

import contextlib
import subprocess

import pytest

HEAD, OTHER = "10.77.0.1", "10.77.0.2"


@contextlib.contextmanager
def namespace():
    """Yields the process that holds it."""
    command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && read _"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("cannot make a network namespace")
        yield holder.pid


def inside(pid):
    return ["nsenter", f"--net=/proc/{pid}/ns/net"]


def ip(pid, words):
    subprocess.run([*inside(pid), "ip", *words.split()], check=True, timeout=30)


@contextlib.contextmanager
def two_hosts():
    with namespace() as head, namespace() as other:
        ip(head, f"link add wire type veth peer name wire netns {other}")
        for pid, address in ((head, HEAD), (other, OTHER)):
            ip(pid, f"address add {address}/24 dev wire")
            ip(pid, "link set wire up")
        yield head, other
