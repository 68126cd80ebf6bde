"""What to try next, when a run has ended short of its goal or no better than it began."""

import contextlib
import json
import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memtape.errors import Diagnostic, Error, printable
from memtape.learn.learner import scheduled
from memtape.run.progress import number
from memtape.run.stats import Stats, standard_error
from memtape.settings.algorithms import default_envs
from memtape.settings.given import given_in
from memtape.settings.presets import overlay, preset
from memtape.settings.resolve import policies_of, resolve
from memtape.settings.saved import from_json, merge, to_json
from memtape.settings.sections import Settings

if TYPE_CHECKING:
    from memtape.run.run import Run

#: A shorter run that has not learned needs more steps before anything else.
LONG_RUN = 100_000
#: Episodes played with the memory and without it, unless they would add a tenth to the steps.
_EPISODES = 32
#: Attention over a longer episode is too slow to be the next thing to try.
_LONGEST_READ = 2000
_DIRECT = "Attention over whole episodes reads any earlier step directly."
Values = dict[str, Any]


class Advice(Diagnostic):
    """A run has ended, and there is something to try."""


def advise(run: "Run", goal: Settings, folder: Path | None, taken: int) -> str | None:
    """`run` has reached the steps of `goal`, and has `taken` so many since it was last asked."""
    stats, confirmed = run._trainer.stats, run._checkpointer.judge.score
    target, mean = goal.until_return, stats.mean_return
    if mean is None:
        if goal.algorithm == "bc" or (target is None and stats.steps < LONG_RUN):
            return None
        found = f"No episode has ended in {stats.steps:,} steps; if none can, set a time limit."
        return f"{found} {_go_on(goal, stats, folder)}"
    if target is not None and goal.eval.env:
        score = number(run._checkpointer.judge.validated or confirmed)
        return f"The return in {goal.eval.env} is {score}. {_go_on(goal, stats, folder)}"
    now = stats.mark()
    first, *_ = marks = [*stats.history, now]
    gained = _rose(first, now)
    # Otherwise its first return may have been as good as any can be.
    had_weights = any(policy.weights for policy in policies_of(goal).values())
    began_untrained = not (stats.began or had_weights or goal.algorithm == "bc")
    if target is None and (gained or now[0] < 2 * first[0] or not began_untrained):
        return None
    if not gained and stats.competes:
        found = "One player's gain is another's loss, so their mean return cannot rise"
        return None if target is None else f"{found}; leave until_return out."
    found = f"The return is {number(mean)}"
    if now[0] != first[0]:
        found += f", {'up from' if gained else 'no better than its first,'} {number(first[1])}"
    if target is not None and mean >= target and confirmed is not None:
        found += f", but the last weights score {number(confirmed)} on new episodes."
        return f"{found} {_go_on(goal, stats, folder)}"
    earlier = [mark for mark in marks if mark[0] <= 0.7 * stats.steps] or [now]
    if gained and _rose(earlier[-1], now):
        return f"{found}, and still rising. {_go_on(goal, stats, folder)}"
    if stats.steps < LONG_RUN or (target is not None and mean >= target):
        return f"{found}, but the run is short. {_go_on(goal, stats, folder)}"
    # Weights fit only the model that they have.
    for reason, base, values in () if had_weights else _options(run, goal, stats, taken):
        with contextlib.suppress(Error):  # Not every change suits every run.
            return printable(f"{found}. {reason} {_command(base, values, goal)}")
    fix = "`memtape tune` searches the settings, and `memtape explain` shows the set-up."
    return f"{found}. {fix} {_go_on(goal, stats, folder)}"


def _rose(then: Any, now: Any) -> bool:
    """Whether a mean has grown by more than two standard errors."""
    return now[1] - then[1] > 2 * math.hypot(then[2], now[2])


def _options(
    run: "Run", goal: Settings, stats: Stats, taken: int
) -> Iterator[tuple[str, str, Values]]:
    """A finding, a preset or none, and the settings to lay over it; the likeliest first."""
    own, trial = _changed(goal), goal.rollout.trial
    algorithm, returns = goal.algorithm, set(stats.episode_returns)
    length = trial * sum(stats.episode_lengths) / len(stats.episode_lengths)
    online = algorithm != "bc"
    auto = online and not goal.data and not _is_auto(goal)
    # All that the user has set, less what belongs to another algorithm.
    foreign = () if algorithm == "ppo" else ("algorithm", algorithm)
    task = {key: x for key, x in own.items() if key not in foreign}
    direct: Values = {"steps": 3 * goal.steps, "memory": {"kind": "attention", "window": "episode"}}
    if algorithm == "ppo":
        direct |= {"rollout": {"steps": "episode"}, "ppo": {"bptt_steps": None}}
    elif online:
        direct[algorithm] = {"window": "episode", "context": None}
    reads_all = overlay({key: x for key, x in own.items() if key != "memory"}, direct)
    for policy in (one for one in run._trainer.policies.values() if one.could_point):
        text = "A Discrete action stands beside a list, and can pick an item only as a pointer."
        yield text, "", merge(own, {"model": {"pointer": policy.could_point}})
    sees_reward = all("previous_reward" in one.extras for one in run._trainer.policies.values())
    if trial > 1 and not sees_reward:
        text = "The policy sees no reward, so it cannot tell how a trial's earlier episodes went."
        yield text, "", merge(own, {"model": {"previous_reward": True}})
    if online and len(returns) == 1 and {mark[1] for mark in stats.history} <= returns:
        text = (
            "Every episode has earned the same, so no reward has shown what is better. Begin on an "
            "easier task or shape the reward, or explore more."
        )
        if auto:
            yield text, "auto", task
        if algorithm == "ppo":
            yield text, "", merge(own, {"ppo": {"entropy": 0.05}, "steps": 3 * goal.steps})
    if length > (reach := _reach(goal)) and goal.memory.kind != "none":
        text = (
            f"Episodes last {length:,.0f} steps, but a gradient follows at most {reach:,.0f}, so a "
            "late reward cannot teach what to remember early."
        )
        rollout = preset("auto")["rollout"]
        whole = {} if length <= rollout["steps"] + rollout["overrun"] else {"steps": "episode"}
        if auto or (online and whole):
            more = {"steps": 3 * goal.steps, "rollout": {"steps": rollout["steps"]} | whole}
            more["ppo"] = {"bptt_steps": None} if goal.ppo.bptt_steps else {}
            yield f"{text} The preset auto can keep them whole.", "auto", overlay(task, more)
        if length <= _LONGEST_READ:
            yield f"{text} {_DIRECT}", "", reads_all
    ignored = _ignored_memory(run, taken, length / trial)
    if auto:
        text = "The preset auto, which is made to need no tuning, has not been tried."
        kept = {key: x for key, x in task.items() if key != "memory" or not ignored}
        yield f"{ignored} {text}".strip(), "auto", kept
    if ignored and length <= _LONGEST_READ and goal.memory.window != "episode":
        yield f"{ignored} {_DIRECT}", "", reads_all


def _reach(settings: Settings) -> float:
    """The most steps that a gradient follows."""
    rollout, section = settings.rollout, getattr(settings, settings.algorithm)
    if settings.algorithm == "bc" or "episode" in (section.context, getattr(section, "window", 0)):
        return math.inf
    if settings.algorithm != "ppo":
        return section.window + (section.window if section.context is None else section.context)
    steps = math.inf if rollout.steps == "episode" else rollout.steps + rollout.overrun
    return min(steps + section.context, section.bptt_steps or math.inf)


def _ignored_memory(run: "Run", taken: int, length: float) -> str:
    if run.settings.memory.kind == "none":
        return "The policy has no memory."
    episodes = _EPISODES * run.settings.rollout.trial
    with contextlib.suppress(Error):
        if 20 * episodes * length <= taken:
            results = [run.evaluate(episodes, False, forget=forget) for forget in (True, False)]
            cleared, kept = ((0, one.mean_return, standard_error(one._groups)) for one in results)
            if not _rose(cleared, kept):
                return (
                    f"The policy ignores its memory: it scores {number(kept[1])} with it and "
                    f"{number(cleared[1])} without."
                )
    return ""


def _is_auto(settings: Settings) -> bool:
    own, theirs = to_json(settings).get("ppo", {}), preset("auto")["ppo"]
    return 2 * sum(own.get(key) == value for key, value in theirs.items()) > len(theirs)


def _changed(settings: Settings) -> Values:
    """The settings that differ from their defaults, as JSON."""
    needed = {"env": settings.env, "algorithm": settings.algorithm, "data": settings.data}
    usual = to_json(resolve(needed)) | {"env": "", "algorithm": "ppo", "data": None}
    usual["rollout"]["envs"] = default_envs(settings.algorithm, settings.rollout.overrun)
    usual["memory"] = to_json(resolve(needed | {"memory": settings.memory.kind}).memory)
    usual["memory"]["kind"] = "lstm"
    return _difference(to_json(settings), usual)


def _difference(own: Values, usual: Values) -> Values:
    changed = {key: value for key, value in own.items() if value != usual.get(key, ...)}
    for key, value in changed.items():
        if isinstance(value, dict) and isinstance(usual.get(key), dict) and usual[key]:
            changed[key] = _difference(value, usual[key])
    return changed


def _is_local(settings: Settings) -> bool:
    """Whether only the program that made the run has its environment, modules or arguments."""
    names = [name for name in given_in(settings) if "<" in name or name.startswith("__main__:")]
    return bool(names) or '{"__' in json.dumps(to_json(settings))


def _go_on(goal: Settings, stats: Stats, folder: Path | None) -> str:
    steps = max(3 * goal.steps, 2 * stats.steps, LONG_RUN)
    rates = getattr(goal, goal.algorithm).lr
    if isinstance(rates, list) and not scheduled(rates, stats.steps):
        longer = {"lr": [[at * steps // stats.steps, rate] for at, rate in rates]}
        values = merge(_changed(goal), {"steps": steps, goal.algorithm: longer})
        return printable(f"The learning rate has reached 0. {_command('', values, goal)}")
    if folder is None or _is_local(goal):
        target = "" if goal.until_return is None else f", {goal.until_return!r}"
        return f"Try:\n  run.train({steps:_}{target})"
    return printable(f"Try:\n  memtape resume {shlex.quote(str(folder))} --steps {steps}")


def _command(base: str, values: Values, goal: Settings) -> str:
    """A new run with `values` over the preset `base`, as the user can type it."""
    values = _difference(values, preset(base)) if base else values
    values = {key: value for key, value in values.items() if value != {}}
    resolve(from_json(overlay(preset(base), values) if base else values))
    if _is_local(goal):
        given = [key for key in values if key in ("env", "env_args", "data", "policies")]
        rest = [f"{key}={value!r}" for key, value in values.items() if key not in given]
        words = ", ".join([*(f"{key}=run.settings.{key}" for key in given), *rest])
        return f"Try:\n  mt.{'Auto' if base else 'Run'}({words}).train()"
    values = values if base else {"algorithm": "ppo"} | values  # The command's default is auto.
    return f"Try:\n  {shlex.join(['memtape', 'train', *base.split(), *_flags(values, '--')])}"


def _flags(values: Values, prefix: str) -> Iterator[str]:
    for key, value in values.items():
        is_name = prefix.endswith(("policies.", "parts."))
        flag = prefix + (key if is_name else key.replace("_", "-"))
        flag = "--memory" if flag == "--memory.kind" else flag
        if isinstance(value, dict) and value and all(map(str.isidentifier, value)):
            yield from _flags(value, f"{flag}.")
            continue
        is_word = isinstance(value, str) and ("args" not in prefix or _reads_as_text(value))
        text = value if is_word else json.dumps(value)
        yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _reads_as_text(value: str) -> bool:
    words = "true", "false", "null", "none", "nan", "inf", "infinity"
    return value[:1].isalpha() and value == value.strip() and value.lower() not in words
