"""What stored agents do, as JSON. `write.py` records it, and the tests do it again."""

import json
from pathlib import Path

DATA = Path(__file__).parent / "data"
#: Steps that an agent takes before its state is saved, and after.
STEPS = 6


def plain(value):
    """`value` as JSON gives it back."""
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def act(agent, inputs, greedy, start=0, stop=None):
    observations = agent.observation_space.from_jsonable(inputs["observations"])
    steps = list(zip(observations, inputs["rewards"], strict=True))[start:stop]
    return plain([agent.act(observation, reward, greedy) for observation, reward in steps])


def state_path(root, name, policy):
    return root / "states" / f"{name}{policy and '-'}{policy}.safetensors"
