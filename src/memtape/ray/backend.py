"""How the workers find each other."""

import datetime
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from ray.train.backend import Backend
from ray.train.torch import TorchConfig
from torch import distributed

from memtape.errors import Error


def loopback_interface() -> str:
    """Each system has its own name for it."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == "127.0.0.1" for entry in addresses):
            return name
    raise Error("no network interface has the address 127.0.0.1; enable the loopback interface")


@dataclass
class MeetInFile(TorchConfig):
    """For workers on one machine, which call `meet` themselves.

    Ray Train would have them meet in PyTorch's TCP store, which listens on every interface and asks
    the DNS server for the name of each client, even on the loopback address.
    """

    file: str = ""

    @property
    def backend_cls(self) -> Any:
        return Backend

    def meet(self, rank: int, size: int) -> None:
        # Without an interface, Gloo looks the machine's name up.
        interface = loopback_interface()
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME=interface)
        timeout = datetime.timedelta(seconds=self.timeout_s)
        distributed.init_process_group(self.backend, Path(self.file).as_uri(), timeout, size, rank)
