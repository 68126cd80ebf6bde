"""A subprocess that serves a `Host` over its standard streams, until they close."""

import os
import pickle
import random
import sys
import traceback
from typing import Any

import cloudpickle
import numpy as np

from memtape.rollout.host import Host


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What environments read or print must not touch the protocol.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if hasattr(os, "register_at_fork"):  # A simulator's own child would hide this one's death.
        os.register_at_fork(after_in_child=replies.close)
    host: Any = None
    try:
        sys.path[:] = pickle.load(requests)
        while True:
            method, args = pickle.load(requests)
            try:
                if method == "open":
                    opening, seed = cloudpickle.loads(args[0]), args[1]
                    _seed_globals(seed)
                    host = Host(*opening)
                    reply = cloudpickle.dumps((None, None))
                else:
                    if method == "reset" and args[0] is not None:
                        _seed_globals((seed + args[0]) % 2**32)
                    reply = cloudpickle.dumps((getattr(host, method)(*args), None))
            except Exception as error:
                reply = pickle.dumps((str(error), traceback.format_exc()))
            replies.write(reply)
            replies.flush()
    except (EOFError, BrokenPipeError):
        pass
    finally:
        if host is not None:
            host.close()


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


if __name__ == "__main__":
    main()
