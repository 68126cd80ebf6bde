"""Environments that misbehave on a worker."""

import os
import signal
from pathlib import Path

import gymnasium as gym


class Fateful(gym.Wrapper):
    """On worker 1, at the given step of its life, it raises or kills its own process.

    It kills only while the file `fuse` exists, and removes that first.
    """

    def __init__(self, step, fuse=None):
        super().__init__(gym.make("memtape/StatelessCartPole-v0"))
        self.left, self.fuse = step, fuse
        # A TCP store would have asked the DNS server about its clients.
        assert "RANK" not in os.environ or "MASTER_PORT" not in os.environ

    def step(self, action):
        self.left -= 1
        if self.left == 0 and os.environ.get("RANK") == "1":
            if self.fuse is None:
                raise KeyError("the gearbox fell off")
            if Path(self.fuse).exists():
                Path(self.fuse).unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)
