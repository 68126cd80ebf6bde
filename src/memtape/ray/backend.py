"""How the workers find each other."""

import datetime
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.train.backend import Backend
from ray.train.torch import TorchConfig
from torch import distributed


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
        interface = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME=interface)
        timeout = datetime.timedelta(seconds=self.timeout_s)
        distributed.init_process_group(self.backend, Path(self.file).as_uri(), timeout, size, rank)
