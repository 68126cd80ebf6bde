"""Where the driver and the workers leave messages for each other."""

import asyncio
from collections import defaultdict
from typing import Any

import ray


@ray.remote(num_cpus=0, max_concurrency=10_000)
class Mailbox:
    """Ray Train runs one function to its end, so the driver cannot call its workers itself."""

    def __init__(self) -> None:
        self._queues: defaultdict[Any, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    async def post(self, addresses: list[Any], message: Any) -> None:
        for address in addresses:
            self._queues[address].put_nowait(message)

    async def fetch(self, address: Any) -> Any:
        return await self._queues[address].get()
