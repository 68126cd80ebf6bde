"""Actions that pick an item."""

import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from support.compare import assert_same
from support.items import SHOWN, Marked, demonstrations

import memtape as mt
from memtape.cli.main import main
from memtape.kernels import jit
from memtape.spaces.parts import MOST_ITEMS
from memtape.spaces.pointers import find_pointers
from memtape.spaces.text import codes_of
from memtape.state.columns import tree_to_device

POINTER, FEW = {"pointer": "things"}, {"envs": 4, "steps": 8}
each_form = pytest.mark.parametrize("shown", SHOWN)


def run_on(kind=mt.PPO, model=POINTER, memory="gru", **args):
    pointer = {"pointer": {"pick": "things"}} if args.get("mixed") else {}
    return kind(Marked, env_args=args, model=model | pointer, memory=memory, rollout=FEW, threads=1)


def shaken(**args):
    """An untrained run whose every weight matters."""
    run = run_on(**args)
    with torch.no_grad():
        for weight in run.policy.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    return run


@each_form
def test_it_learns_to_pick_and_the_weights_serve_more_items(shown):
    settings = {"env_args": {"shown": shown}, "model": POINTER, "memory": "none", "threads": 1}
    run = mt.PPO(Marked, rollout={"envs": 32, "steps": 4}, ppo={"lr": 0.003}, **settings)
    run.train(2000 if shown == "board" else 1500)
    assert run.metrics["replay_error"] < 1e-4
    assert run.evaluate(50).mean_return > 3.8
    assert run.evaluate(50, env_args={"count": 30}).mean_return > 3


@pytest.mark.parametrize("kind", [mt.Auto, mt.DQN, mt.BC], ids=lambda kind: kind.__name__)
def test_every_learner_learns_to_pick_and_hands_its_weights_on(kind, tmp_path):
    own = {
        mt.Auto: {"rollout": {"envs": 16, "steps": 8}, "ppo": {"minibatch_steps": 32}},
        mt.DQN: {"dqn": {"start_steps": 200, "batch_steps": 64, "lr": 3e-3}},
        mt.BC: {"data": demonstrations(40), "bc": {"lr": 0.01}},
    }
    run = kind(Marked, model=POINTER, threads=1, **own[kind])
    run.train(2000, out=tmp_path)
    assert run.evaluate(50).mean_return > 3.6
    larger = mt.PPO(Marked, env_args={"count": 9}, weights=str(tmp_path), threads=1)
    assert larger.evaluate(50).mean_return > 3.4


@pytest.mark.parametrize("memory", ["gru", "stack+lstm"])
@pytest.mark.parametrize("args", [{"masks": True}, {"mixed": True}, {"shown": "graph"}], ids=str)
def test_no_action_is_masked_or_past_the_last_item(args, memory):
    """The environment checks each."""
    run = run_on(model=POINTER | {"critic": "separate"}, memory=memory, **args)
    assert run.train(96).steps == 96 and run.metrics["replay_error"] < 1e-4


@pytest.mark.parametrize("shown", ["list", "graph", "rows"])
def test_reordering_the_items_reorders_the_probabilities_and_nothing_else(shown):
    run, env = shaken(shown=shown, mixed=True), Marked(shown, mixed=True)
    agents, draws = [run.agent(critic=True) for _ in range(2)], np.random.default_rng(0)
    env.reset(seed=0)
    for count in (6, 6, 6) if shown == "rows" else (5, 2, 6):
        seen, order = env.show(count)[0], draws.permutation(count)
        things = seen["things"]
        if shown == "graph":
            moved = things._replace(nodes=env.rows[order], edge_links=order.argsort()[things[2]])
        else:
            moved = things[order]
        for agent, own in zip(agents, (things, moved), strict=True):
            agent.act(seen | {"things": own})
        (how, pick, way), others = (agent.probabilities() for agent in agents)
        assert pick[:count].std() > 1e-3 and not pick[count:].any()
        for ours, theirs in zip(
            (how, np.append(pick[order], pick[count:]), way), others, strict=True
        ):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
        assert agents[0].value() == pytest.approx(agents[1].value(), abs=1e-4)


@each_form
def test_kernels_give_the_eager_outputs_and_gradients(shown):
    policy, env = shaken(shown=shown).policy, Marked(shown)
    seen = [env.reset(seed=seed)[0] for seed in range(12)]
    inputs = tree_to_device(policy.observations.from_list(seen), policy.device)

    def outputs():
        segments = mt.Segments([5, 7], keep_state=False)
        output = policy(inputs, segments, policy.initial_state(2))
        return torch.cat([output.parameters, output.heads["value"]], 1)

    assert_same(outputs, jit.eager()(outputs), list(policy.parameters()), 1e-4)


@pytest.mark.parametrize(
    "args",
    [
        {"mixed": True},
        {"shown": "graph", "masks": True},
        pytest.param({"shown": "rows"}, marks=pytest.mark.slow),
        pytest.param({"shown": "board"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_an_export_picks_as_the_agent_does_from_any_count(args, tmp_path):
    run, env = shaken(memory="none", **args), Marked(**args)
    run.train(32)
    agent = run.agent()
    agent.export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    env.reset(seed=0)
    for count in range(7) if env.shown in ("list", "graph") else [6]:
        seen, info = env.show(count)
        feed = {"observation.order": codes_of("take that"), "state.step": np.array(0)} | info
        things = seen["things"]
        if env.shown == "graph":
            parts = things.nodes, np.eye(2, dtype="f")[things.edges], things.edge_links
            feed |= {
                f"observation.things.{k}": x for k, x in zip(things._fields, parts, strict=True)
            }
        else:
            feed["observation.things"] = things
        feed |= {"state.previous_action": np.zeros(11, "f")} if env.mixed else {}
        agent.reset()
        action = agent.act(seen | {"order": "Take that"}, mask=info.get("action_mask"))
        (found,) = session.run(["action.pick" if env.mixed else "action"], feed)
        assert found == (action["pick"] if env.mixed else action)


def test_lists_that_leave_no_choice():
    agent, rows = run_on().agent(), np.zeros((7, 2), "f")
    mask = np.arange(6) >= 4
    assert agent.act({"things": rows[:0], "order": ""}, greedy=False) == 0
    assert agent.act({"things": rows[:0], "order": ""}, greedy=False, mask=mask) == 4
    with pytest.raises(mt.Error, match="has 7 items, but the action can name only 6"):
        agent.act({"things": rows, "order": ""})
    with pytest.raises(mt.Error, match="allows none of the 3 items"):
        agent.act({"things": rows[:3], "order": ""}, mask=mask)
    with pytest.raises(mt.Error, match="past the limit of 100,000"):
        agent.act({"things": np.zeros((MOST_ITEMS + 1, 2), "f"), "order": ""})


def test_a_demonstration_may_not_point_past_the_last_item():
    data = demonstrations(3)
    data[1]["observations"][2]["things"], data[1]["actions"][2] = np.zeros((2, 2), "f"), 5
    with pytest.raises(mt.Error, match="episode 1 of the data, step 2: the action points past"):
        mt.BC(Marked, data=data, model=POINTER)


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        ({"pointer": "thing"}, {}, "no part 'thing'.*things"),
        ({"pointer": "order"}, {}, "does not hold the 6 items"),
        ({"pointer": True}, {"shown": "rows"}, "could mean"),
        ({"pointer": "things"}, {"mixed": True}, "is for one Discrete action"),
        ({"pointer": {"pik": "things"}}, {"mixed": True}, "no Discrete part 'pik'.*pick"),
        (POINTER | {"drop_keys": ["things"]}, {}, "which the actor does not see"),
        (POINTER | {"action_counts": True}, {}, "action_counts would be ignored"),
        (POINTER | {"policy_head": [8]}, {}, "policy_head would be ignored"),
        (POINTER | {"layout": {"things": "flat"}}, {"shown": "rows"}, "remove its layout"),
    ],
)
def test_a_pointer_that_cannot_work_is_refused(model, args, message):
    with pytest.raises(mt.Error, match=message):
        mt.PPO(Marked, env_args=args, model=model)


def test_an_action_points_at_a_list_of_its_own_name():
    seen = spaces.Dict(jobs=SHOWN["list"](4), speed=SHOWN["rows"](4))
    acted = spaces.Dict(jobs=spaces.Discrete(4), speed=spaces.Discrete(4))
    assert [one.target for one in find_pointers(None, seen, acted)] == [("jobs",)]
    assert find_pointers(False, seen, acted) == []


@pytest.mark.parametrize("pointer", [None, False, "things"])
def test_a_discrete_action_beside_a_list_is_told_of_the_setting(pointer, monkeypatch, capsys):
    monkeypatch.setattr(Marked, "step", lambda env, _: (env.show()[0], 0.0, True, False, {}))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        run_on(model={"pointer": pointer}).train(64)
    flags = [] if pointer is None else ["--model.pointer", str(pointer).lower()]
    assert main(["explain", "--env", "support.items:Marked", "--rollout.steps", "2", *flags]) == 0
    shown, hint = " ".join(capsys.readouterr().out.split()), 'model.pointer = "things"'
    assert sum(hint in str(one.message) for one in said) == (hint in shown) == (pointer is None)
    assert ("action picks from observation.things" in shown) == bool(pointer)
