"""The example of a whole project. `pytest -rP` prints its figures."""

import numpy as np
import onnxruntime
import pytest
from gymnasium.utils.env_checker import check_env
from PIL import Image
from support.runs import rows


def test_the_task_is_a_valid_environment(example):
    check_env(example("signpost").Signpost(render_mode="rgb_array"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_curriculum_carries_over_and_is_filmed_and_exported(seed, example, tmp_path):
    module = example("signpost")
    result = module.main(seed, tmp_path)
    low, high = result.interval
    assert result.info["is_success"] >= 0.95 and low <= result.mean_return <= high
    assert min(result.episode_lengths) > 16

    logged = rows(tmp_path)
    assert logged[0]["info/is_success"] < 0.6 and logged[-1]["info/is_success"] > 0.9
    assert logged[0]["mean_length"] < 9 <= logged[-1]["mean_length"]
    with Image.open(tmp_path / "play.gif") as film:
        assert film.n_frames >= 3 * 17

    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    dtypes = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
    env, successes = module.Signpost(16), []
    for episode in range(20):
        feed = {
            port.name: np.zeros(
                [n if isinstance(n, int) else 0 for n in port.shape], dtypes[port.type]
            )
            for port in session.get_inputs()
        }
        state, over = [name for name in feed if name.startswith("state.")], False
        feed["observation"] = env.reset(seed=episode)[0]
        while not over:
            action, *values = session.run(["action", *(f"next_{name}" for name in state)], feed)
            feed["observation"], reward, *ends, info = env.step(int(action))
            feed |= dict(zip(state, values, strict=True)) | {"reward": np.array(reward, np.float32)}
            over = any(ends)
        successes.append(info["is_success"])
    assert np.mean(successes) >= 0.9
