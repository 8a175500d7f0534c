"""How busy a GPU is, according to nvidia-smi. The figure includes our own work, so ask while we are idle."""

import subprocess
import time

from fp4tune.errors import CudaError
from fp4tune.runtime import devices

BUSY_PERCENT = 10


def device_utilization(device: int) -> int:
    try:
        address = devices.checked(devices.driver().cuDeviceGetPCIBusId(32, devices.device_handle(device)))
    except CudaError:
        return 0
    return utilization(address.split(b"\0")[0].decode().strip())


def utilization(pci_address: str) -> int:
    """How busy a card is, in percent, or 0 if nvidia-smi cannot tell."""
    command = ["nvidia-smi", f"--id={pci_address}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]

    def sample() -> int:
        try:
            return int(subprocess.run(command, capture_output=True, timeout=5, check=True).stdout)
        except (OSError, ValueError, subprocess.SubprocessError):
            return 0

    if (first := sample()) < BUSY_PERCENT:
        return first
    time.sleep(1)  # the figure covers up to the last second, which may hold work that has just ended
    return sample()
