"""The head of a private Ray cluster: `python -m slimerl.cluster.head FOLDER CPUS GPUS`."""

import signal
import sys
from pathlib import Path

import ray

if __name__ == "__main__":
    folder, cpus, gpus = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    quiet = {"include_dashboard": False, "log_to_driver": False}
    context = ray.init("local", num_cpus=cpus, num_gpus=gpus, _temp_dir=str(folder), **quiet)
    (folder / "starting").write_text(context.address_info["gcs_address"])
    (folder / "starting").rename(folder / "address")
    signal.pause()
