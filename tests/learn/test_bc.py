"""Learning from demonstrations."""

import contextlib
import copy
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.runs import CARTPOLE, command, rows, same_tensors, tensors
from support.tapes import MEMORIES, collect, plain, start
from support.worlds import Flat, Sampled

import memtape as mt
from memtape.learn.averaging import Averaging
from memtape.rollout.demonstrations import Demonstrations
from memtape.settings import names

MAZE = {"env": "memtape/TMaze-v0", "env_args": {"length": 4}}
BOX = spaces.Box(-1, 1, (2,))


def play(env, choose, count):
    episodes = []
    for seed in range(count):
        observation, _ = env.reset(seed=seed)
        episode, over = {"observations": [observation], "actions": [], "rewards": []}, False
        while not over:
            episode["actions"].append(choose(episode["observations"]))
            observation, reward, *ends, _ = env.step(episode["actions"][-1])
            episode["observations"].append(observation)
            episode["rewards"].append(reward)
            over = any(ends)
        episodes.append(episode)
    return episodes


@pytest.fixture(scope="module")
def mazes():
    def expert(seen):
        return 0 if not seen[-1][0] else 1 if seen[0][1] > 0 else 3

    return play(gym.make("memtape/TMaze-v0", length=4), expert, 40)


def brief(data, **settings):
    return mt.BC(**MAZE | {"data": data, "bc": {"minibatches": 2}} | settings)


def test_it_needs_its_memory_to_copy_an_expert(mazes):
    found = {}
    for memory in ("gru", "none"):
        run = brief(mazes, memory=memory, bc={"minibatches": 6}, eval={"episodes": 40})
        found[memory] = run.train(8000).mean_return, run.metrics["held_out_loss"]
    assert found["gru"][0] == 1 and found["gru"][1] < 0.01
    assert found["none"][0] < 0.7 and found["none"][1] > 0.1


def test_it_copies_continuous_actions_on_their_own_scale():
    actions = spaces.Box(10, 30, (1,))
    env = functools.partial(Sampled, BOX, actions, (5, 5))
    data = play(env(), lambda seen: 20 + 8 * seen[-1][:1], 60)
    run = mt.BC(env, data=data, memory="none")
    run.train(6000)
    assert run.agent().act([0.5, 0]) == pytest.approx([24], abs=1)


@pytest.mark.parametrize("memory", [*MEMORIES, {"kind": "graph", "edges": ["topk:2"]}], ids=str)
def test_every_memory_lowers_the_loss(memory, mazes):
    run = brief(mazes[:8], memory=memory)
    assert run.iterate()["loss"] > [run.iterate() for _ in range(3)][-1]["loss"]


SPACES = [
    (spaces.Discrete(4, start=2), spaces.Discrete(3, start=-1)),
    (spaces.Dict(a=BOX, b=spaces.Tuple([spaces.Discrete(2), BOX])), spaces.MultiDiscrete([2, 3])),
    (spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.MultiBinary(2)),
    (spaces.Sequence(BOX), spaces.Box(0, 4, (2,), np.int64)),
    (
        spaces.Graph(BOX, None),
        spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(-np.inf, np.inf, (2,))),
    ),
]


@pytest.mark.parametrize(("observed", "actions"), SPACES, ids=str)
def test_a_demonstration_gives_the_tape_that_playing_it_did(observed, actions, monkeypatch):
    logs = []
    env = functools.partial(Sampled, observed, actions, (6, 6), logs)
    trainer = start(env, 1, "episode", model={"previous_reward": True})
    (played,) = collect(trainer)
    monkeypatch.setitem(names.given, "d", [{f"{key}s": rows for key, rows in logs[0].items()}])
    read = Demonstrations("d", trainer.policies["default"], "auto").read(0)
    for name, column in played.columns["inputs"].items():
        ours = read.columns["inputs"][name]
        if isinstance(column, mt.Ragged):
            assert plain(column) == plain(ours)
        else:
            torch.testing.assert_close(column, ours)
    np.testing.assert_allclose(read.columns["action"], played.columns["action"], 1e-5)
    assert mt.BC(env, data=names.given["d"]).iterate()["steps"] == 6


def test_a_mask_takes_illegal_actions_out_of_the_loss(mazes):
    forced = [one | {"masks": np.eye(4, dtype=np.int8)[one["actions"]]} for one in mazes]
    assert brief(forced).iterate()["loss"] == 0
    assert brief(forced, rollout={"masks": "none"}).iterate()["loss"] > 1


class Lazy:
    def __init__(self, episodes):
        self.episodes, self.read = episodes, []

    def __len__(self):
        return len(self.episodes)

    def __getitem__(self, index):
        self.read.append(index)
        return self.episodes[index]


def test_episodes_are_read_as_needed_and_held_out_ones_are_never_trained_on(mazes):
    data = Lazy(mazes)
    run = brief(data, bc={"iteration_steps": 15, "held_out": 0.25})
    held, data.read = set(data.read[-3:]), []
    assert len(held) == 3
    for _ in range(20):
        run.iterate()
    assert sorted(data.read[:30]) == sorted(data.read[30:]) and len(set(data.read)) == 30
    assert not held & set(data.read)


def test_a_resumed_run_goes_on_as_an_unbroken_one(mazes, tmp_path):
    whole, first = brief(mazes), brief(mazes)
    whole.train(900)
    first.train(300, out=tmp_path)
    second = mt.BC.resume(tmp_path)
    second.train(900)
    assert same_tensors(tensors(whole), tensors(second))
    assert [row["steps"] for row in rows(tmp_path) if "eval_return" in row] == [360, 900]
    assert mt.load(tmp_path).act([0, 1]) == 0
    with pytest.raises(mt.Error, match=r"algorithm is bc.*mt\.BC"):
        mt.PPO.resume(tmp_path)
    del names.given[first.settings.data]
    with pytest.raises(mt.Error, match="give them again"):
        mt.BC.resume(tmp_path)
    assert mt.Run.resume(tmp_path, data=mazes).train(1000).steps == 1080


def test_it_stops_at_a_return_that_evaluation_reaches(mazes):
    result = brief(mazes, eval={"every_steps": 300}).train(20_000, until_return=1)
    assert result.mean_return == 1 and result.steps < 10_000


def test_its_weights_start_ppo_and_export(mazes, tmp_path, capsys):
    run = brief(mazes, memory="gru", bc={"minibatches": 6})
    run.train(8000, out=tmp_path)
    assert mt.PPO(**MAZE, memory="gru", weights=tmp_path).evaluate().mean_return == 1

    # A new critic has layers of its own, and learns alone at first.
    run = mt.Auto(**MAZE, weights=tmp_path, rollout={"steps": 8})
    parts = run.policy.actor, run.policy.critic
    for moved in [False, True], [False, True], [False, True], [False, True], [True, True]:
        before = [next(part.parameters()).clone() for part in parts]
        run.iterate()
        after = (next(part.parameters()) for part in parts)
        assert [not a.equal(b) for a, b in zip(before, after, strict=True)] == moved
    assert mt.PPO(**MAZE, weights=tmp_path, model={"critic": "shared"}).policy.critic is None
    assert command(capsys, "export", tmp_path)[0] == 0


def changed(key, step, value):
    def change(episode):
        episode[key][step] = value

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda e: e["actions"].extend([0, 0]), "step 6: there are 7 actions but 6 obs.*give one"),
        (lambda e: e["actions"].pop(), "step 4: there are 4 actions but 6 observations"),
        (lambda e: e["rewards"].pop(), "step 4: there are 5 actions but 4 rewards"),
        (changed("actions", 2, 4), r"step 2: action is 4.*not in Discrete\(4\); mend"),
        (changed("actions", 2, 0.5), "step 2: action is 0.5"),
        (changed("actions", 1, np.nan), "step 1: action is nan"),
        (changed("actions", 1, "left"), "step 1: the action is 'left'"),
        (changed("actions", 3, [0, 1]), "step 3: the action is"),
        (changed("observations", 3, [np.nan, 0]), "step 3: observation holds nan"),
        (changed("observations", 0, [0, 0, 0]), r"step 0: observation has the shape \(3,\)"),
        (changed("rewards", 4, np.inf), "step 4: the reward is inf"),
        (lambda e: e.pop("actions"), 'has no "actions"'),
        (lambda e: e.update(actions=[]), "has no steps; remove it"),
        (lambda e: e.update(actions=3), "actions is a int; give a sequence"),
        (lambda e: e.update(masks=[[0, 1, 1, 1]] * 5), "step 0: .* mask forbids"),
    ],
)
def test_bad_data_names_the_episode_and_the_step(change, message, mazes):
    data = copy.deepcopy(mazes[:9])
    change(data[7])
    with pytest.raises(mt.Error, match=f"episode 7 of the data.*{message}"):
        brief(data)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": []}, "no episodes"),
        ({"data": None}, "give them as data"),
        ({"data": {"observations": []}}, "data is a dict; give a list"),
        ({"data": iter([])}, "data is a list_iterator"),
        ({"data": "no/such-v0"}, "no folder and no Minari dataset"),
        ({"data": "."}, "cannot read .* as a Minari dataset"),
        ({"ppo": {"lr": 3e-3}}, "ppo.lr would be ignored, since the algorithm is bc"),
        ({"rollout": {"steps": 5}}, "rollout.steps would be ignored by bc"),
        ({"model": {"critic": "separate"}}, "model.critic would be ignored"),
        ({"algorithm": "ppo", "bc": None}, "data would be ignored by ppo"),
    ],
)
def test_what_cannot_be_used_is_refused(settings, message, mazes, monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with pytest.raises(mt.Error, match=message):
        brief(**{"data": mazes} | settings)


def test_an_extra_loss_is_trained(mazes):
    class Pull(mt.Loss):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def forward(self, batch):
            assert batch.values is None and len(batch.actions) == len(batch.recalled)
            return self.weight.square()

    run = brief(mazes, bc={"losses": [Pull]})
    run.iterate()
    assert tensors(run)["default/losses.0.weight"] < 1


def test_masks_in_recorded_episodes_are_used(tmp_path, capsys):
    mt.PPO(Flat, rollout={"envs": 2}).save(tmp_path)
    assert command(capsys, "record", tmp_path, "--episodes 4")[0] == 0
    run = mt.BC(Flat, data=tmp_path / "dataset", bc={"held_out": 0})
    legal = run._trainer.collect().tapes["default"].columns["legal"]
    assert legal.shape[1] == 3 and (legal.sum(1) == 2).all()
    with pytest.raises(mt.Error, match=r"episode 0, step 0.*data's observation is absent"):
        mt.BC(CARTPOLE, data=tmp_path / "dataset")


def test_the_weights_are_a_running_mean_of_those_of_plain_adam(mazes, monkeypatch):
    def visited(run):
        weights = run._trainer.learners["default"].adam.weights
        return [(run.iterate(), weights.clone())[1] for _ in range(12)]

    shown = visited(brief(mazes))
    monkeypatch.setattr(Averaging, "iteration", lambda *_: contextlib.nullcontext())
    latest = visited(brief(mazes))
    mean = latest[0]
    for count, (found, newest) in enumerate(zip(shown, latest, strict=True), 1):
        mean = mean.lerp(newest, min(8 / count, 1))
        torch.testing.assert_close(found, mean, atol=1e-5, rtol=0)
    assert (shown[-1] - latest[-1]).abs().max() > 1e-3


def test_a_layer_that_is_frozen_late_does_not_drift_with_the_mean(mazes):
    run = brief(mazes)
    run.train(3000)
    frozen, *others = run.policy.parameters()
    before = copy.deepcopy([frozen, *others])
    frozen.requires_grad_(False)
    run.train(3500)
    assert torch.equal(frozen, before[0]) and not torch.equal(others[-1], before[-1])
