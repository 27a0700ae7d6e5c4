"""What a worker is given, and what is asked of its device."""

import logging
import socket
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from slimerl.cluster.host import NodeInfo
from slimerl.cluster.placement import Placement
from slimerl.cluster.preflight import PACKAGES, DeviceReport, judge, missing_tools
from slimerl.cluster.variables import NodeSettings, node_settings, process_variables
from slimerl.plan.hardware import GIB
from slimerl.plan.plan import ProcessSettings, Reservation, Slot
from slimerl.system import network
from slimerl.system.network import LOOPBACK, PortBlock, held_port, interface_variables

HEALTHY = DeviceReport(dict.fromkeys(PACKAGES, "1"), "H100", (9, 0), GIB)


def variables_of(environment, *nodes):
    """For a process on the first of these nodes, each given by its environment."""
    nodes = [
        NodeInfo(LOOPBACK, ["4", "6"], {}, NodeSettings(node, "saver.so", "/cu13/lib")) for node in nodes
    ]
    return Placement(Reservation("cuda", (2,)), None, [], nodes).variables([Slot(0, 1)], environment, "name")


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
    variables = variables_of(ProcessSettings(of_flags, offload), {"LD_PRELOAD": of_node})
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
    with held_port() as port, socket.socket() as other:
        with pytest.raises(OSError, match="in use"):
            other.bind((LOOPBACK, port))
        socket.create_server((LOOPBACK, port)).close()


def test_a_default_yields_to_one_value_of_the_users_for_the_whole_job(monkeypatch):
    name = "NCCL_CUMEM_ENABLE"
    monkeypatch.delenv(name, raising=False)
    plain = ProcessSettings({}, defaults={name: "0"})
    assert variables_of(plain, {}, {})[name] == "0"
    assert variables_of(plain, {}, {name: "1"})[name] == "1"
    assert variables_of(replace(plain, variables={name: "0"}), {name: "1"})[name] == "0"
    monkeypatch.setenv(name, "1")
    assert variables_of(plain, {name: "0"})[name] == "1"


@pytest.mark.parametrize("name", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_expandable_segments_are_taken_out_with_a_note(name, caplog):
    caplog.set_level(logging.INFO, "slimerl")
    setting = {name: "max_split_size_mb:64, expandable_segments:True"}
    assert variables_of(ProcessSettings({}, ordinary_segments=True), setting)[name] == "max_split_size_mb:64"
    assert variables_of(ProcessSettings(setting, ordinary_segments=True), {})[name] == "max_split_size_mb:64"
    assert name not in variables_of(ProcessSettings({}), setting)
    assert caplog.text.count(f"taken out of {name}") == 1


def test_the_memory_saver_finds_torchs_cuda_runtime_with_no_toolkit(monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    node = node_settings()
    assert (Path(node.cuda_runtime) / "libcudart.so.13").exists()
    variables = process_variables(ProcessSettings({"LD_LIBRARY_PATH": "/own"}, memory_saver=True), node, {})
    assert variables["LD_LIBRARY_PATH"] == f"/own:{node.cuda_runtime}"
    # Only the driver's own library may still be missing, on a machine with no GPU.
    assert all("libcuda.so" in problem for problem in missing_tools(variables, compilers=False))


def test_a_preload_that_fails_is_named():
    (problem,) = missing_tools({"LD_PRELOAD": "/absent/saver.so"}, compilers=False)
    assert "cannot preload" in problem and "/absent/saver.so" in problem


def test_missing_compilers_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "bin/g++"))
    nvcc, cxx = missing_tools(None, compilers=True)
    assert f"no nvcc at {tmp_path}/bin/nvcc" in nvcc and "no C++ compiler" in cxx
    (tmp_path / "bin").mkdir()
    for name in ("nvcc", "g++"):
        (tmp_path / "bin" / name).touch(0o755)
    assert missing_tools(None, compilers=True) == []


def test_nccl_and_gloo_get_exactly_the_interface_of_the_address(monkeypatch):
    interfaces = {"eth10": "10.0.1.1", "eth1": "10.0.0.1"}
    found = {name: [SimpleNamespace(address=address)] for name, address in interfaces.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: found)
    variables = interface_variables("10.0.0.1")
    assert (variables["NCCL_SOCKET_IFNAME"], variables["GLOO_SOCKET_IFNAME"]) == ("=eth1", "eth1")


def test_a_block_of_ports_is_for_its_server_and_for_no_other_block(monkeypatch):
    block = PortBlock(16)
    assert block.first + 16 < 32768
    for port in range(block.first + 1, block.first + 16):
        socket.create_server((LOOPBACK, port)).close()
    monkeypatch.setattr(network, "BLOCK_PORTS", range(block.first, block.first + 17))
    with pytest.raises(OSError, match="no 16 ports in a row are free"):
        PortBlock(16)
    block.close()
    with socket.create_server((LOOPBACK, block.first + 9)), pytest.raises(OSError, match="in a row"):
        PortBlock(16)
    PortBlock(16).close()


def test_a_node_without_deep_ep_is_named_only_if_an_engine_needs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_ep", None)
    assert missing_tools(None, compilers=False) == []
    (problem,) = missing_tools(None, compilers=False, deep_ep=True)
    assert "lacks the package deep_ep" in problem
