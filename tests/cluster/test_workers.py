"""What a worker is given, and what is asked of its device."""

import socket
from dataclasses import replace

import pytest

from slimerl.cluster.host import Site
from slimerl.cluster.network import LOOPBACK, hold_port
from slimerl.cluster.placement import Placement
from slimerl.cluster.preflight import PACKAGES, Findings, judge
from slimerl.config.hardware import GIB
from slimerl.config.plan import Environment, Reservation, Slot

HEALTHY = Findings(dict.fromkeys(PACKAGES, "1"), "H100", (9, 0), GIB)


@pytest.mark.parametrize(
    ("of_node", "of_flags", "offload", "preload"),
    [
        ("", {}, False, None),
        ("", {}, True, "saver.so"),
        ("node.so", {}, False, "node.so"),
        ("node.so", {"LD_PRELOAD": "flag.so"}, True, "saver.so:flag.so:node.so"),
    ],
)
def test_the_memory_saver_adds_to_a_users_preload(of_node, of_flags, offload, preload):
    site = Site(LOOPBACK, ["4", "6"], {}, of_node, "saver.so")
    placement = Placement(Reservation("cuda", (2,)), None, [], [site])
    variables = placement.variables([Slot(0, 1)], Environment(of_flags, offload), "trainer-0")
    assert (variables.get("LD_PRELOAD"), variables["CUDA_VISIBLE_DEVICES"]) == (preload, "6")


@pytest.mark.parametrize(
    ("change", "backend", "error"),
    [
        ({"capability": (7, 5)}, None, "7.5, and bf16 needs 8.0"),
        ({"capability": (8, 6)}, "fa4", "8.6, too low for --sglang-attention-backend fa4"),
        ({"capability": (10, 0)}, "fa3", "fa3 does not run on"),
        ({"versions": HEALTHY.versions | {"ray": "2"}}, None, "second has ray 2, but first has 1"),
    ],
)
def test_an_unfit_device_is_named(change, backend, error):
    (found,), warnings = judge({"first": HEALTHY, "second": replace(HEALTHY, **change)}, backend)
    assert found.startswith("second") and error in found and not warnings


def test_little_shared_memory_is_one_warning():
    small = replace(HEALTHY, shared_memory=64 << 20)
    errors, (warning,) = judge({"first": small, "second": small}, "fa3")
    assert not errors and "64 MiB" in warning


def test_a_held_port_is_for_a_server_and_no_other_socket():
    with hold_port(LOOPBACK) as held, socket.socket() as other:
        with pytest.raises(OSError, match="in use"):
            other.bind(held.getsockname())
        socket.create_server(held.getsockname()).close()
