"""Testing any memory against the contract."""

from typing import Any, NoReturn

import numpy as np
import torch
from gymnasium import spaces

from memtape.errors import ContractError
from memtape.memory.cell import Cell, as_memory
from memtape.memory.contract import Memory
from memtape.memory.trial import LENGTHS, Trial, contents, first_difference
from memtape.state.tree import concat, put, select

#: Each rule, with the likely fix for breaking it.
RULES = {
    "the state passed in is not changed": (
        "Build new tensors and lists, without +=, append, item assignment or in-place methods"
    ),
    "no state hides on the module": "Keep what changes in the state that is passed in and returned",
    "randomness is recorded": "Remove dropout, and make random choices inside segments.choose",
    "nothing reads the future": "Let a row read only itself and earlier rows",
    "nothing reads another episode": (
        "Stop at segments.offsets, take no statistics over the batch, and mask with torch.where, "
        "since multiplying by 0 lets a NaN through"
    ),
    "stepping equals one call equals any split": (
        "Start each segment from its state, return the state after its last row, and take "
        "positions from segments.steps"
    ),
    "gradients flow": "Remove detach(), .data, no_grad and conversions to NumPy or Python numbers",
}
_USUAL = vars(torch.nn.Module())
_UNCHANGED, _HIDDEN, _RANDOM, _FUTURE, _APART, _SPLIT, _GRADIENT = RULES


class _Broken(Exception):
    pass


def check(
    memory: Memory | Cell,
    input_size: int,
    *,
    observation_space: Any = None,
    action_space: Any = None,
    seed: int = 0,
) -> None:
    """Run `memory` on random episodes, and raise `ContractError` at the first rule it breaks.

    Views show samples of the spaces: by default a Box as wide as the input, and 2 actions.
    """
    if observation_space is None:
        observation_space = spaces.Box(-1, 1, (input_size,))
    action_space = spaces.Discrete(2) if action_space is None else action_space
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        trial = Trial(as_memory(memory), input_size, observation_space, action_space)
        try:
            with torch.no_grad():
                stepped = _step(trial)
                _check_repeatable(trial)
                _check_isolation(trial)
                _check_splits(trial, *stepped, np.random.default_rng(seed))
            with torch.enable_grad():
                _check_gradients(trial, stepped[0])
        except _Broken as broken:
            rule, finding = broken.args
            raise ContractError(
                f'{type(memory).__name__} breaks the rule "{rule}": {finding}. {RULES[rule]}.'
            ) from None


def _fail(rule: str, finding: str) -> NoReturn:
    raise _Broken(rule, finding)


def _step(trial: Trial) -> tuple[torch.Tensor, dict[int, Any]]:
    """Act as training does, recording choices. Gives the outputs, and the state after each row."""
    live, calls = trial.memory.initial_state(len(LENGTHS)), []
    states: dict[int, Any] = {}
    for step in range(LENGTHS.max()):
        episodes = np.flatnonzero(step < LENGTHS)
        state = select(live, episodes)
        before = contents(state)
        rows, y, after, choices = trial.run(episodes, episodes * 0 + step, episodes * 0 + 1, state)
        if change := first_difference(before, contents(state)):
            _fail(_UNCHANGED, f"before and after the call at step {step}, {change}")
        states |= {row: contents(select(after, np.array([i]))) for i, row in enumerate(rows)}
        calls.append((rows, y, choices))
        live = put(live, episodes, after)
    rows, *results = concat(calls)
    outputs, trial.choices = select(results, np.argsort(rows))
    return outputs, states


def _attributes(memory: Memory) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for name, module in memory.named_modules():
        for attribute, tree in (vars(module) | module._buffers).items():
            if attribute not in _USUAL:
                found |= contents(tree, f"{name}.{attribute}".lstrip(".").removeprefix("cell."))
    return found


def _check_repeatable(trial: Trial) -> None:
    everything = np.arange(len(trial.x))
    random_state, attributes = torch.get_rng_state(), _attributes(trial.memory)
    first = trial.run_whole()
    trial.run_whole(-trial.x)
    change = first_difference(attributes, _attributes(trial.memory))
    drew = not torch.equal(random_state, torch.get_rng_state())
    if gap := trial.first_gap(first, trial.run_whole(), everything):
        if drew and not change:
            _fail(_RANDOM, f"when a call is repeated, {gap}")
        _fail(_HIDDEN, f"when a call is repeated, {gap}" + (f"; self.{change}" if change else ""))


def _check_isolation(trial: Trial) -> None:
    base, steps, index = trial.run_whole(), trial.whole.steps, trial.whole.index

    def compare(rule: str, changed: Any, watched: Any, value: Any, what: str) -> None:
        x = torch.where(torch.from_numpy(changed[:, None]).to(base.device), value, trial.x)
        rows = np.flatnonzero(watched)
        if gap := trial.first_gap(base[rows], trial.run_whole(x)[rows], rows):
            _fail(rule, f"when {what}, {gap}")

    other = 3 * torch.randn_like(trial.x)
    longest = index == LENGTHS.argmax()
    for step in range(1, LENGTHS.max()):
        later = longest & (steps >= step)
        compare(_FUTURE, later, longest & ~later, other, f"the inputs from step {step} on change")
    for value, how in ((other, "changes"), (torch.nan, "holds NaN")):
        for episode in range(len(LENGTHS)):
            compare(_APART, index == episode, index != episode, value, f"episode {episode} {how}")


def _check_splits(
    trial: Trial, outputs: torch.Tensor, states: dict[int, Any], generator: np.random.Generator
) -> None:
    # Cutting after each step in turn finds the first at which the state goes wrong.
    plans = [np.full(len(LENGTHS), size) for size in range(2, LENGTHS.max() + 1)]
    for sizes in [*plans, *generator.integers(1, 8, (3, len(LENGTHS)))]:
        live, done = trial.memory.initial_state(len(LENGTHS)), np.zeros_like(LENGTHS)
        while (done < LENGTHS).any():
            episodes = generator.permutation(np.flatnonzero(done < LENGTHS))
            lengths = np.minimum(sizes, LENGTHS - done)[episodes]
            rows, y, after, _ = trial.run(episodes, done[episodes], lengths, select(live, episodes))
            how = f"between stepping and a call on segments of {lengths.tolist()} steps"
            if gap := trial.first_gap(outputs[rows], y, rows):
                _fail(_SPLIT, f"{how}, {gap}")
            done[episodes] += lengths
            for i, episode in enumerate(episodes):
                expected = states[trial.offsets[episode] + done[episode] - 1]
                if change := first_difference(expected, contents(select(after, np.array([i])))):
                    _fail(_SPLIT, f"{how}, after step {done[episode] - 1}, {change}")
            live = put(live, episodes, after)


def _check_gradients(trial: Trial, outputs: torch.Tensor) -> None:
    x = trial.x.clone().requires_grad_()
    y = trial.run_whole(x, keep_state=False)
    if gap := trial.first_gap(outputs, y.detach(), np.arange(len(y))):
        _fail(_SPLIT, f"between stepping and a call with gradients and no keep_state, {gap}")
    if not y.requires_grad:
        _fail(_GRADIENT, "the output at step 0 has no gradient")
    weighted = y * torch.randn_like(y)
    leaves = {"x": x} | {k: v for k, v in trial.memory.named_parameters() if v.requires_grad}
    grads = torch.autograd.grad(weighted.sum(), [*leaves.values()], None, True, allow_unused=True)
    for name, grad in zip(leaves, grads, strict=True):
        if grad is None and (name != "x" or _depends(trial, np.arange(len(x)), np.arange(len(x)))):
            _fail(_GRADIENT, f"no gradient reaches {name.removeprefix('cell.')} from any step")
        if grad is not None and not grad.to_dense().isfinite().all():
            _fail(_GRADIENT, f"the gradient of {name.removeprefix('cell.')} is NaN or infinite")
    first, stuck = trial.offsets[LENGTHS.argmax()], []
    for step in range(1, LENGTHS.max()):
        earlier, row = np.arange(first, first + step), np.array([first + step])
        grad = torch.autograd.grad(weighted[row].sum(), x, None, True, materialize_grads=True)[0]
        if grad[earlier].any():
            return
        stuck += [step] * _depends(trial, earlier, row)
    if stuck:
        _fail(_GRADIENT, f"step {stuck[0]} depends on earlier inputs, but no gradient reaches them")


@torch.no_grad()
def _depends(trial: Trial, inputs: Any, outputs: Any) -> bool:
    x = trial.x.clone()
    x[inputs] = 3 * torch.randn_like(x[inputs])
    return bool(trial.first_gap(trial.run_whole()[outputs], trial.run_whole(x)[outputs], outputs))
