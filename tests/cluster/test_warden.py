import mmap
import subprocess
import sys
import uuid
from pathlib import Path

from slimerl.cluster import warden

CHILD = """
import mmap, sys, time
print("started", flush=True)
with open(sys.argv[1], "wb") as own:
    own.write(b"x")
while True:
    try:
        maps = [mmap.mmap(file.fileno(), 1) for file in [open(path, "r+b") for path in sys.argv[1:]]]
        break
    except (OSError, ValueError):
        time.sleep(0.01)
print("mapped", flush=True)
time.sleep(60)
"""


def test_shared_memory_goes_unless_another_process_still_maps_it():
    own, borrowed = (Path(f"/dev/shm/slimerl-test-{uuid.uuid4().hex}") for _ in range(2))
    process = warden.start([sys.executable, "-c", CHILD, str(own), str(borrowed)], stdout=subprocess.PIPE)
    try:
        assert process.stdout.readline() == b"started\n"
        borrowed.write_bytes(b"x")  # as a trainer makes its CUDA IPC files after the engine has started
        with borrowed.open("r+b") as file, mmap.mmap(file.fileno(), 1):
            assert process.stdout.readline() == b"mapped\n"
            warden.stop(process)
        assert (own.exists(), borrowed.exists()) == (False, True)
    finally:
        warden.stop(process)
        own.unlink(missing_ok=True)
        borrowed.unlink(missing_ok=True)
