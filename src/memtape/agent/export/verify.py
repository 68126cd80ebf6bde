"""Running an exported step in ONNX Runtime beside the policy that it came from."""

import copy
from typing import Any

import numpy as np

from memtape.agent.export.step import as_items, input_dtype, item_rows
from memtape.envs import MASK_KEY
from memtape.memory.export.carry import refusal
from memtape.policy.policy import Policy
from memtape.policy.streams import Streams
from memtape.spaces.parts import Part
from memtape.state.ragged import Ragged

#: The lengths of the episodes that are compared.
EPISODES = 70, 30
_TOLERANCE = 1e-3


def verify(content: bytes, policy: Policy, owner: str) -> tuple[Any, float]:
    """The session, and the largest difference in `parameters`. Raises if that is too large."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        generator = np.random.default_rng(0)
        gaps = np.concatenate([_episode(session, policy, n, generator) for n in EPISODES])
    except Exception as error:
        raise refusal(owner, f"ONNX Runtime fails on it ({error})") from error
    if not (gaps <= _TOLERANCE).all():
        step = int(np.argmin(gaps <= _TOLERANCE))
        raise refusal(
            owner,
            f"its export differs by {gaps[step]:.2g} at step {step} of a trial; look for "
            "randomness, or for a branch on a value or a size",
        )
    return session, float(gaps.max())


def _episode(session: Any, policy: Policy, length: int, generator: np.random.Generator) -> Any:
    streams, slot = Streams(policy, generator), np.arange(1)
    streams.grow(1)
    feed = {port.name: _zeros(port) for port in session.get_inputs()}
    if MASK_KEY in feed:
        feed[MASK_KEY][:] = True
    names, gaps = [port.name for port in session.get_outputs()], []
    for step in range(length):
        columns: dict[str, Any] = {}
        for part in policy.observations.parts:
            if part.is_ragged:
                count = min([step % 7, *(one.size for one in policy.pointers)])
                given = item_rows(part, count, generator)
                feed |= {name: rows.numpy() for name, rows in given.items()}
                columns |= {k: Ragged(x, [count]) for k, x in as_items(part, given).items()}
                continue
            feed[part.name] = _sample(part, policy, generator)
            columns |= part.convert([feed[part.name]])
        if "reward" in feed and step:
            feed["reward"] = np.array(generator.standard_normal(), np.float32)
            streams.record_reward(slot, feed["reward"])
        wanted = streams.act(slot, columns).outputs["parameters"][0]
        outputs = dict(zip(names, session.run(None, feed), strict=True))
        gaps.append(np.abs(outputs["parameters"] - wanted).max() / max(np.abs(wanted).max(), 1))
        feed |= {name.removeprefix("next_"): outputs[name] for name in names if name[:5] == "next_"}
        if "state.previous_action" in feed:  # Both go on from the action that the policy drew.
            feed["state.previous_action"] = streams.previous["previous_action"][0].copy()
    return np.array(gaps)


def dtype_of(port: Any) -> str:
    """NumPy's name for the type of an input or output."""
    name = port.type.removeprefix("tensor(")[:-1]
    return {"float": "float32", "double": "float64"}.get(name, name)


def _zeros(port: Any) -> Any:
    shape = [size if isinstance(size, int) else 0 for size in port.shape]
    return np.zeros(shape, dtype_of(port))


def _sample(part: Part, policy: Policy, generator: np.random.Generator) -> Any:
    """Numbers are drawn where training found them, since far outside all are clipped alike."""
    statistics = policy.scaler._by_name.get(part.name)
    dtype = input_dtype(part, policy)
    if part.kind == "real" and statistics is not None:
        noise = generator.standard_normal(part.space.shape)
        return np.array(statistics.moments[1].numpy() + noise / statistics.gain.numpy(), dtype)
    space = copy.copy(part.space)
    space.seed(int(generator.integers(2**30)))
    value = np.array(space.sample(), dtype)
    return np.array(value.clip(-1e3, 1e3)) if part.kind == "real" else value
