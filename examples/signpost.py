"""A whole project: one's own task, a curriculum, a held-out size, a video and an export."""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np

import memtape as mt


class Signpost(gym.Env):
    """A sign at the start shows a colour. At the corridor's end, open the door of that colour."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}
    # The colours of the sign, the left door and the right door. 0 means that it is out of sight.
    observation_space = gym.spaces.MultiDiscrete([3, 3, 3])
    action_space = gym.spaces.Discrete(3)  # Walk on, open the left door, open the right door.

    def __init__(self, length=2, render_mode=None):
        self.length, self.render_mode = length, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, left = self.np_random.integers(1, 3, size=2)
        self.doors, self.place, self.side, self.time = (left, 3 - left), 0, 0, 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        opened = bool(action and self.place == self.length)
        if opened:
            self.side = -1 if action == 1 else 1
        elif action == 0:
            self.place = min(self.place + 1, self.length)
        success = opened and self.doors[action - 1] == self.sign
        out_of_time = self.time >= 4 * self.length + 4
        reward = float(success) - 0.1 / self.length
        return self.observe(), reward, opened, out_of_time, {"is_success": success}

    def observe(self):
        doors = self.doors if self.place == self.length else (0, 0)
        return np.array([self.sign if self.place == 0 else 0, *doors])

    def render(self):
        colours = np.array([[255] * 3, [230, 120, 20], [30, 110, 200], [215] * 3, [30] * 3])
        cells = np.zeros((3, self.length + 1), int)
        cells[1], cells[0, 0], cells[::2, -1] = 3, self.sign, self.doors
        cells[1 + self.side, self.place] = 4
        return colours[cells].astype(np.uint8).repeat(24, 0).repeat(24, 1)


def main(seed=0, out="runs/signpost", lengths=(2, 4, 8), held_out=16, steps=20_000):
    with mt.Auto(Signpost, seed=seed) as run:
        for stage, length in enumerate(lengths, 1):
            run.train(stage * steps, env_args={"length": length}, out=out, progress=True)
            print(f"length {length}: success rate {run.metrics['info/is_success']:.2f}")

        result = run.evaluate(200, env_args={"length": held_out})
        low, high = result.interval
        print(
            f"length {held_out}, never trained on: success rate {result.info['is_success']:.2f}, "
            f"return {result.mean_return:.3f} (95% interval {low:.3f} to {high:.3f})"
        )
        mt.plot(run, "mean_return", "info/is_success", out=Path(out, "curves.png"))
        mt.video(run, Path(out, "play.gif"), episodes=3, reads=True, env_args={"length": held_out})
        run.agent().export(Path(out, "policy.onnx"))
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="runs/signpost")
    main(**vars(parser.parse_args()))
