"""A member of a real gloo group dies, and the others live on."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import wait
from datetime import timedelta

import torch
import torch.distributed as dist

from slimerl.system.broadcast_group import BroadcastGroup
from slimerl.system.network import LOOPBACK, open_store, stop_name_lookups
from testkit.own_process import in_own_process
from testkit.waiting import wait_for

TIMEOUT = timedelta(seconds=60)
MEMBERS = 3


def join(store, rank):
    group = BroadcastGroup(
        "test", store, rank=rank, size=MEMBERS, device=torch.device("cpu"), timeout=TIMEOUT
    )
    group.joined.result()
    return group


def receive(ports, rank):
    """Exits with 0 once the group is abandoned. Gloo aborts a process that gets more than it expects."""
    stop_name_lookups()
    store = dist.TCPStore(LOOPBACK, ports.get(), timeout=TIMEOUT)
    group = join(store, rank)
    store.set(f"joined-{rank}", "")
    announcement = group.broadcast_json()
    wait_for(group.is_abandoned)
    has_content = announcement.done() and not announcement.exception()
    os._exit(1 if has_content else 0)


def send_after_a_death():
    """Returns the exit status of the receiver that was not killed."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    forking = multiprocessing.get_context("fork")
    ports = forking.SimpleQueue()
    receivers = {rank: forking.Process(target=receive, args=(ports, rank)) for rank in range(1, MEMBERS)}
    for receiver in receivers.values():
        receiver.start()
    stop_name_lookups()
    store = open_store(LOOPBACK, MEMBERS, TIMEOUT)
    for _ in receivers:
        ports.put(store.port)
    group = join(store, rank=0)
    store.wait([f"joined-{rank}" for rank in receivers])

    dead = receivers.pop(MEMBERS - 1)  # gloo sends to the survivor first
    os.kill(dead.pid, signal.SIGKILL)
    dead.join()
    time.sleep(0.2)  # so that the sender has seen the connection close
    sent = [group.broadcast_json(["a bucket"]), group.broadcast(torch.zeros(100_000, dtype=torch.uint8))]
    wait(sent)
    assert all(future.exception() for future in sent)
    time.sleep(0.2)  # the trainer closes a group only once it has looked at the results
    group.close()
    (survivor,) = receivers.values()
    survivor.join()
    return survivor.exitcode


def test_no_bucket_follows_an_announcement_that_broke_off():
    assert in_own_process(send_after_a_death) == 0
