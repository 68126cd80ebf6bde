import shlex

import pytest

from memtape.cli import flags
from memtape.cli.main import _Parser
from memtape.settings.resolve import resolve


def parse(line):
    parser, argv = _Parser(), shlex.split(line)
    flags.add_config(parser)
    flags.add_settings(parser)
    flags.admit_settings(parser, argv)
    return flags.given_settings(parser.parse_args(argv))


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("--memory GRU --memory.size=256", {"memory": {"kind": "gru", "size": 256}}),
        ("--memory.size 3 --memory gru", {"memory": {"kind": "gru", "size": 3}}),
        ("--memory none", {"memory": "none"}),
        ("--steps 3e6 --until-return -2.5e2", {"steps": 3_000_000, "until_return": -250}),
        ("--steps 3_000 --until_return 1", {"steps": 3000, "until_return": 1}),
        ("--rollout.steps episode", {"rollout": {"steps": "episode"}}),
        ("--ppo.max-grad-norm none", {"ppo": {"max_grad_norm": None}}),
        ("--ppo.lr 3e-4", {"ppo": {"lr": 0.0003}}),
        ("--ppo.lr '[[0, 1e-3], [1e6, 0]]'", {"ppo": {"lr": [[0, 0.001], [1_000_000, 0]]}}),
        ("--model.normalize False", {"model": {"normalize": False}}),
        ("--model.normalize no", {"model": {"normalize": False}}),
        ("--model.previous-reward", {"model": {"previous_reward": True}}),
        *(
            (f"--model.encoder {text}", {"model": {"encoder": [32, 16]}})
            for text in ("32,16", "32 16", "'[32, 16]'", "[32, 16]", "[32,16]")
        ),
        ("--model.encoder 32", {"model": {"encoder": [32]}}),
        ("--model.encoder []", {"model": {"encoder": []}}),
        ("--model.encoder mine:Net", {"model": {"encoder": "mine:Net"}}),
        ("--model.keys 0 image", {"model": {"keys": ["0", "image"]}}),
        *(
            (
                f"--memory graph --memory.edges {text}",
                {"memory": {"kind": "graph", "edges": ["back:1", "first"]}},
            )
            for text in ("back:1,first", "back:1 first", """'["back:1", "first"]'""")
        ),
        (
            "--model.critic separate --model.critic-memory none",
            {"model": {"critic": "separate", "critic_memory": "none"}},
        ),
        (
            "--memory lstm+gru --memory.parts.gru.learned-start",
            {"memory": {"kind": "lstm+gru", "parts": {"gru": {"learned_start": True}}}},
        ),
        (
            "--env-args.max-steps 9 --env-args.size [2,64] --env-args.mode none --env-args.b true",
            {"env_args": {"max_steps": 9, "size": [2, 64], "mode": "none", "b": True}},
        ),
        ("""--env-args '{a: 1}' --env-args.b '"7"'""", {"env_args": {"a": 1, "b": "7"}}),
        (
            "--policies.red-team.agents 'red_*' --policies.red-team.memory.kind gru",
            {"policies": {"red-team": {"agents": ["red_*"], "memory": "gru"}}},
        ),
    ],
)
def test_flags_give_the_settings_that_python_would(line, values):
    assert resolve(parse(f"--algorithm ppo --env a {line}")) == resolve({"env": "a"} | values)


def test_flags_override_a_file_key_by_key(tmp_path):
    (tmp_path / "a.toml").write_text('env = "a"\nmemory = "gru"\n[ppo]\nlr = 0.5\nepochs = 9')
    settings = resolve(parse(f"--ppo.lr 0.25 {tmp_path / 'a.toml'} --memory.size 7"))
    assert (settings.ppo.lr, settings.ppo.epochs) == (0.25, 9)
    assert (settings.memory.kind, settings.memory.size) == ("gru", 7)
