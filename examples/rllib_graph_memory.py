"""A graph memory, which grows at every step, inside stock RLlib PPO.

python examples/rllib_graph_memory.py
"""

from ray.rllib.algorithms.ppo import PPOConfig

from memtape.ray import local_ray
from memtape.rllib import with_memory


def configure(seed=0):
    config = (
        PPOConfig()
        .environment("memtape:memtape/CueRecall-v0", env_config={"length": 50})
        # 120 steps of each environment a batch, so updates cut some of the episodes.
        .env_runners(num_env_runners=1, num_envs_per_env_runner=50)
        .training(train_batch_size_per_learner=6000, minibatch_size=1500, num_epochs=4)
        .training(lr=3e-3, lambda_=0.95, clip_param=0.2, entropy_coeff=0.01, grad_clip=0.5)
        .debugging(seed=seed)
    )
    return with_memory(config, {"kind": "graph", "size": 32, "edges": ["back:1", "first"]})


def train(algorithm, until_return=0.95, most_steps=400_000):
    steps = mean = 0
    while not mean >= until_return and steps < most_steps:
        result = algorithm.train()["env_runners"]
        steps, mean = result["num_env_steps_sampled_lifetime"], result.get("episode_return_mean", 0)
    return mean, steps


if __name__ == "__main__":
    with local_ray():
        algorithm = configure().build_algo()
        print("mean return {:.2f} after {:,.0f} steps".format(*train(algorithm)))
        algorithm.stop()
