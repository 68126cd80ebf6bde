import copy
import functools
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.runs import KINDS, Chain, History, Items, Mixed, Viewer, pushed, small, wander

import memtape as mt
from memtape.state.tree import count_bytes
from memtape.store import spaces as saved_spaces
from memtape.store.trees import read_tree, write_tree

MEMORIES = {kind: kind for kind in [*KINDS, "stack+lstm|attention"]} | {
    "learned": {"kind": "graph", "size": 8, "edges": ["first", "salient:2", "nearest:1"]},
    **{cell.__name__: {"kind": cell} for cell in (History, Chain, Viewer)},
}
PLAY = """
import json, sys
import memtape as mt
from support.runs import wander
for run in sys.argv[1:]:
    agent = mt.load(run)
    print(json.dumps([agent.act(obs, 1.0).tolist() for obs in wander(60)]))
"""


def play(agent, observations):
    return np.array([agent.act(obs, 1.0) for obs in observations])


def test_a_new_process_acts_alike_with_every_memory(tmp_path):
    wanted = []
    for index, memory in enumerate(MEMORIES.values()):
        ppo = pushed(memory, model={"critic": "separate" if index % 2 else "shared"})
        ppo.save(tmp_path / str(index))
        wanted.append(play(ppo.agent(), wander(60)).tolist())
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    runs = [tmp_path / str(index) for index in range(len(MEMORIES))]
    output = subprocess.check_output([sys.executable, "-c", PLAY, *runs], env=env, text=True)
    assert list(map(json.loads, output.splitlines())) == wanted
    assert all(np.std(actions) > 0.01 for actions in wanted)


def test_the_agent_gives_the_parameters_that_training_recorded():
    ppo = pushed(
        {"kind": Viewer}, model={"previous_reward": True}, rollout={"envs": 1, "steps": "episode"}
    )
    agent, tape = ppo.agent(), ppo._trainer.collect().tapes["default"].columns
    for n, observation in enumerate(tape["inputs"]["observation"].numpy()):
        # The reward that comes with an episode's first step belongs to the one before.
        action = agent.act(observation, tape["reward"][n - 1] if n else 99.0)
        assert action == pytest.approx(tape["outputs"]["parameters"][n, :1], abs=1e-5)
        agent.state = agent.state | {"previous_action": tape["action"][n : n + 1]}


@pytest.mark.parametrize("name", MEMORIES)
def test_many_environments_act_as_each_would_alone(name):
    ppo, seen = pushed(MEMORIES[name]), wander(36).reshape(12, 3, 2)
    together, alone = ppo.agent(), [ppo.agent() for _ in range(3)]
    for t, batch in enumerate(seen):
        if t == 5:
            together.reset(np.array([False, True, False]))
            alone[1].reset()
        envs = [2, 0] if t % 4 == 3 else [0, 1, 2]
        actions = together.act_batch(batch[envs], np.ones(len(envs)), envs=envs)
        wanted = [alone[env].act(batch[env], 1.0) for env in envs]
        np.testing.assert_allclose(actions, wanted, atol=1e-4)


@pytest.mark.parametrize("name", MEMORIES)
def test_state_is_read_saved_and_restored(tmp_path, name):
    ppo, seen = pushed(MEMORIES[name]), wander(30)
    agent, other = ppo.agent(seed=0), ppo.agent(seed=1)

    def go_on(agent):
        return [agent.act_batch([obs, -obs], [1, 2], False) for obs in seen[20:]]

    play(agent, seen[:20])
    agent.act_batch([seen[0]], envs=[1])
    state = agent.state
    agent.save_state(tmp_path / "state.safetensors")
    wanted = go_on(agent)
    agent.state = state
    other.load_state(tmp_path / "state.safetensors")
    assert state["steps"].tolist() == [20, 1]
    np.testing.assert_array_equal(go_on(agent), wanted)
    np.testing.assert_allclose(go_on(other), wanted, atol=1e-6)


def test_the_state_of_another_model_is_refused(tmp_path):
    small("lstm").agent().save_state(tmp_path / "state")
    with pytest.raises(mt.Error, match=r"state\.memory\.actor\[0\] is torch\.float32 \[16\]"):
        small("gru").agent().load_state(tmp_path / "state")


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_any_tree_survives_a_file(tmp_path):
    tree = {
        1: (torch.eye(2).to_sparse_csr(), torch.eye(2).T, torch.tensor(True)),
        "b": [None, 2.5, "text", {3}, np.int8(3), np.zeros((0, 2))],
    }
    write_tree(tmp_path / "tree", tree)
    assert repr(read_tree(tmp_path / "tree")) == repr(tree)
    with pytest.raises(mt.Error, match=r"state\.a is a object"):
        write_tree(tmp_path / "tree", {"a": object()})


def test_the_graph_is_a_sparse_matrix_of_the_episode():
    agent = small({"kind": "graph|attention", "edges": ["back:1", "first"]}).agent()
    for batch in wander(8).reshape(4, 2, 2):
        agent.act_batch(batch)
    agent.reset(1)
    assert agent.graph().is_sparse and agent.graph(1).shape == (0, 0)
    assert agent.graph().to_dense().tolist() == [
        [0, 0, 0, 0],
        [1, 0, 0, 0],
        [1, 1, 0, 0],
        [1, 0, 1, 0],
    ]


@pytest.mark.parametrize("kind", ["lstm", "attention"])
def test_other_memories_keep_no_graph(kind):
    agent, sizes = small(kind).agent(), []
    for _ in range(2):
        play(agent, wander(30))
        sizes.append(count_bytes(agent.state))
    assert sizes[0] == sizes[1]
    with pytest.raises(mt.Error, match="has no graph"):
        agent.graph()


def test_masks_come_from_the_observation_or_an_argument(tmp_path):
    model = {"drop_keys": ["name"], "critic": "separate", "critic_keys": ["place"]}
    small("gru", Mixed, model=model).save(tmp_path)
    agent, env = mt.load(tmp_path / "checkpoints/latest.safetensors", seed=0), Mixed()
    observation, _ = env.reset(seed=0)
    only_last = {"move": np.int8([0, 0, 1]), "pair": None, "push": None}
    for _ in range(30):
        del observation["place"]  # Only the critic saw it.
        action = agent.act(observation, greedy=False)
        assert action in env.action_space
        assert observation["action_mask"][[action["move"] + 1, *(action["pair"] + [3, 5])]].all()
        assert agent.act(observation, greedy=False, mask=only_last)["move"] == 1
        observation = env.step(action)[0]


def test_a_vector_environments_batch_gives_a_batch():
    agent = small("gru", Mixed, model={"drop_keys": ["name"]}).agent(seed=0)
    envs = gym.vector.SyncVectorEnv([Mixed] * 3)
    observations, _ = envs.reset(seed=0)
    for _ in range(10):
        actions = agent.act_batch(observations, greedy=False)
        assert actions in envs.action_space
        assert observations["action_mask"][range(3), actions["move"] + 1].all()
        observations = envs.step(actions)[0]


def test_variable_size_observations_are_served(tmp_path):
    small("stack+gru", Items).save(tmp_path)
    assert len(mt.load(tmp_path).act_batch([np.zeros((0, 2)), np.zeros((5, 2))])) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda agent: agent.act([1, 2, 3]), r"shape \(3,\).*shape \(2,\)"),
        (lambda agent: agent.act([np.nan, 0]), "holds nan"),
        (lambda agent: agent.act([0, 0], np.inf), "the reward is inf"),
        (lambda agent: agent.act([0, 0], mask=np.zeros(2)), "no legal action"),
        (lambda agent: agent.act_batch(np.zeros((2, 2)), [1]), "2 observations but 1 rewards"),
        (lambda agent: agent.act_batch(np.zeros((2, 2)), 1.0), "rewards"),
        (lambda agent: agent.act_batch(np.zeros((2, 2)), envs=[0, 0]), "different numbers"),
        (lambda agent: agent.act_batch([[0, 0], [0]], envs=[0, 4]), "environment 4"),
        (lambda agent: agent.reset(-1), "from 0"),
    ],
)
def test_bad_input_is_named_and_takes_no_step(call, message):
    agent = small().agent()
    agent.act([0, 0])
    with pytest.raises(mt.Error, match=message):
        call(agent)
    assert agent.state["steps"].sum() == 1


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-np.inf, 0.1]), np.float32([1, np.inf])),
        spaces.Box(0, 255, (3, 2), np.uint8),
        spaces.Box(-np.inf, np.inf, (), np.float64),
        spaces.Box(0, 1, (2,), bool),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3]], np.int32, start=[[1, 1]]),
        spaces.Dict(z=spaces.MultiBinary(2), a=spaces.Tuple([spaces.MultiBinary([2, 2])])),
        spaces.Sequence(spaces.Discrete(2), stack=True),
        spaces.Graph(spaces.Discrete(2), None),
    ],
    ids=str,
)
def test_a_space_survives_json(space):
    found = saved_spaces.decode(json.loads(json.dumps(saved_spaces.encode(space))))
    assert found == space and str(found) == str(space)


class Maker:
    def __call__(self):
        return gym.make("CartPole-v1")


@pytest.mark.parametrize(
    "make",
    [functools.partial(gym.make, "CartPole-v1"), Maker(), Maker().__call__, lambda: Maker()()],
)
def test_a_run_loads_and_resumes_whatever_callable_made_its_environment(make, tmp_path):
    mt.PPO(make, rollout={"envs": 1, "steps": 8}).train(8, out=tmp_path / "run")
    assert mt.load(tmp_path / "run").act(np.zeros(4)) in (0, 1)
    assert mt.PPO.resume(tmp_path / "run").train(16).steps == 16


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
@pytest.mark.parametrize("memory", ["lstm", "mingru"])
def test_a_copy_of_an_agent_goes_its_own_way(memory, duplicate):
    agent, seen = pushed(memory).agent(), wander(6)
    agent.act(seen[0])
    twin, kept = duplicate(agent), agent.state
    wanted = [agent.act(observation) for observation in seen]
    assert [twin.act(observation) for observation in seen[:3]] == wanted[:3]
    agent.state = twin.state
    assert [agent.act(observation) for observation in seen[3:]] == wanted[3:]
    for _ in range(2):
        agent.state = kept
        assert agent.act(seen[0]) == wanted[0]


def test_an_agent_keeps_no_edge_that_follows_from_the_step():
    agent, sizes = small({"kind": "graph", "size": 8, "edges": ["back:1", "back:2"]}).agent(), []
    for _ in range(2):
        for observation in wander(100):
            agent.act(observation)
        sizes.append(count_bytes([agent.state["graph"], agent.state["memory"]]))
    assert sizes[0] == sizes[1] and agent.graph()._nnz() == 199 + 198
