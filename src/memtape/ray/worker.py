"""What runs on each Ray Train worker: an ordinary trainer, an iteration for each order."""

import contextlib
import dataclasses
import os
import pickle
import sys
import traceback
from typing import Any

import ray
import ray.train.torch
import torch

from memtape.agent.policies import under
from memtape.errors import Error
from memtape.ray.backend import MeetInFile
from memtape.ray.group import DistributedGroup, MemberLost
from memtape.run.trainer import Trainer
from memtape.settings import names
from memtape.store.checkpoint import State

DRIVER = "driver"
#: What a worker tells the driver: that it is there, an iteration's results, its replay buffers, or
#: its error.
JOINED, ITERATED, BUFFERS, FAILED = "joined", "iterated", "buffers", "failed"


def work(config: dict[str, Any]) -> None:
    if isinstance(config["meeting"], MeetInFile):
        context = ray.train.get_context()
        config["meeting"].meet(context.get_world_rank(), context.get_world_size())
    mailbox, group = config["mailbox"], DistributedGroup()

    def tell(kind: str, content: Any) -> None:
        ray.get(mailbox.post.remote([DRIVER], (kind, content)))

    trainer = None
    try:
        tell(JOINED, ray.get_runtime_context().current_actor)
        trainer = _start(config, group)
        while order := ray.get(mailbox.fetch.remote(group.rank)):
            if order == (BUFFERS,):
                tell(BUFFERS, (group.rank, pickle.dumps(trainer.buffers())))
            elif order is not True:
                _edit(trainer, *order[1:])
            else:
                group.calls = group.bytes = 0
                metrics = trainer.iterate() | {"team_sums": group.calls, "team_bytes": group.bytes}
                if group.rank == 0:
                    tell(ITERATED, (metrics, pack(trainer.state())))
    except (MemberLost, ray.exceptions.RayActorError):
        pass  # The driver learns the cause from the worker that met it, or from Ray Train.
    except Exception as error:
        tell(FAILED, _describe(error, group.rank))
    finally:
        if trainer is not None:
            trainer.close()


def _start(config: dict[str, Any], group: DistributedGroup) -> Trainer:
    # Where the driver's folders exist on this node, its modules and relative paths work here too.
    sys.path.extend(entry for entry in config["path"] if entry not in sys.path)
    with contextlib.suppress(OSError):
        os.chdir(config["folder"])
    settings, given, spaces = pickle.loads(config["settings"])
    names.given.update(given)
    device = "cpu" if settings.device.lower() == "cpu" else str(ray.train.torch.get_device())
    settings = dataclasses.replace(settings, device=device, threads=settings.threads or 1)
    trainer = Trainer(settings, group, spaces)
    trainer.restore(unpack(config["state"]))
    trainer.refill(pickle.loads(config["buffers"]))
    return trainer


def _edit(trainer: Trainer, arrays: dict[str, Any], records: bytes) -> None:
    """Take the driver's edits to the policies. Running episodes go on."""
    for name, policy in trainer.policies.items():
        edited = under(f"{name}/policy.", arrays)
        policy.load_state_dict({key: torch.tensor(x) for key, x in edited.items()}, strict=False)
    for name, record in pickle.loads(records).items():
        trainer.keepers[name].restore(record)


def pack(state: State) -> Any:
    """As arrays, which Ray sends without pickling them."""
    return {name: tensor.numpy() for name, tensor in state.tensors.items()}, state.data


def unpack(packed: Any) -> State:
    arrays, data = packed
    # Ray's arrays are read-only views of shared memory.
    return State({name: torch.from_numpy(array.copy()) for name, array in arrays.items()}, data)


def _describe(error: Exception, rank: int) -> Error:
    """An error that the driver can unpickle, whatever classes the cause is made of."""
    if isinstance(error, Error):
        kind = next(base for base in type(error).__mro__ if base.__module__ == Error.__module__)
        return kind(f"on worker {rank}: {error}")
    described = Error(f"on worker {rank}: {type(error).__name__}: {error}")
    described.add_note("Raised at:\n" + "".join(traceback.format_tb(error.__traceback__)[-3:]))
    return described
