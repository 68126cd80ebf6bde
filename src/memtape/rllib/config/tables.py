"""RLlib's key names through the years, and the keys that map to nothing."""

#: The newest name of each older or private one.
RENAMED = {
    "_env_to_module_connector": "env_to_module_connector",
    "_learner_connector": "learner_connector",
    "_model_config": "model_config",
    "_model_config_dict": "model_config",
    "_rl_module_spec": "rl_module_spec",
    "_train_batch_size_per_learner": "train_batch_size_per_learner",
    "callbacks": "callbacks_class",
    "create_env_on_driver": "create_env_on_local_worker",
    "custom_eval_function": "custom_evaluation_function",
    "evaluation_num_episodes": "evaluation_duration",
    "framework": "framework_str",
    "input": "input_",
    "lambda": "lambda_",
    "mini_batch_size_per_learner": "minibatch_size",
    "model_config_dict": "model_config",
    "num_envs_per_worker": "num_envs_per_env_runner",
    "num_gpus_per_learner_worker": "num_gpus_per_learner",
    "num_learner_workers": "num_learners",
    "num_rollout_workers": "num_env_runners",
    "num_sgd_iter": "num_epochs",
    "num_workers": "num_env_runners",
    "sample_batch_size": "rollout_fragment_length",
    "sgd_minibatch_size": "minibatch_size",
    "shuffle_sequences": "shuffle_batch_per_epoch",
}

#: Defaults of keys that RLlib has dropped.
DROPPED = {"horizon": None, "soft_horizon": False, "no_done_at_end": False, "sample_batch_size": -1}

#: What R2D2's defaults add to DQN's or change, as Ray 2 had them before it dropped R2D2.
R2D2 = {
    "zero_init_states": True,
    "use_h_function": True,
    "h_function_epsilon": 1e-3,
    "burn_in": -1,
    "adam_epsilon": 1e-3,
    "lr": 1e-4,
    "gamma": 0.997,
    "train_batch_size": 1000,
    "target_network_update_freq": 1000,
    "training_intensity": 150,
    "num_env_runners": 2,
    "batch_mode": "complete_episodes",
    "replay_buffer_config": {"type": "MultiAgentReplayBuffer", "capacity": 100_000},
}

#: The keys of an experiment, beside `run`, `env`, `config` and `stop`, that change no result.
FOR_TUNE = (
    "name run checkpoint_* keep_checkpoints_num local_dir upload_dir storage_* sync_* trial_* "
    "resources_per_trial trial_resources max_failures log_to_file loggers export_formats verbose "
    "frameworks pass_criteria"
)

NOT_NEEDED = {
    "memtape always runs on PyTorch": "framework_str eager* *tf_session_args use_pytorch "
    "enable_tf1_exec_eagerly torch_compile_* torch_ddp_kwargs _tf_policy_* simple_optimizer",
    "memtape reads the keys of both of RLlib's stacks": "enable_rl_module_and_learner "
    "enable_env_runner_and_connector_v2 _enable_new_api_stack _enable_*_api enable_connectors "
    "*_prior_exploration_config _disable_execution_plan_api _per_module_overrides _is_frozen "
    "_use_trajectory_view_api",
    "it places or watches RLlib's processes": "num_cpus_* num_gpus_per_env_runner "
    "num_gpus_per_worker custom_resources_* placement_strategy _fake_gpus local_gpu_idx "
    "create_*_env_runner create_env_on_* max_requests_in_flight_* *_timeout_s remote_* "
    "restart_failed_* recreate_failed_* ignore_*_failures max_num_*_restarts delay_between_* "
    "num_consecutive_* validate_* num_aggregator_* gym_env_vectorize_mode sample_async "
    "enable_async_evaluation "
    "evaluation_num_* evaluation_parallel_to_training evaluation_force_reset_* "
    "policy_map_* policy_states_are_swappable memory* object_store_memory* no_eager_on_workers "
    "extra_python_environs_* __*__ worker_index",
    "it is for a kind of replay that this algorithm does not use": "replay_*",
    "steps stay in the process that learns from them": "compress_observations episodes_to_numpy "
    "episode_lookback_horizon *_env_runner_states *env_runner_state_server* *_filter_stats "
    "synchronize_filters sync_filters_*",
    "memtape reports every iteration, over the last 100 episodes": "log_* metrics_* min_time_s_* "
    "min_iter_time_s min_*_timesteps_per_* timesteps_per_iteration keep_per_episode_* monitor "
    "collect_metrics_timeout logger_* stats_cls_lookup sampler_perf_* render_env record_env "
    "always_attach_evaluation_results",
    "memtape writes its own run folder": "checkpoint_* export_native_model_files "
    "_use_msgpack_checkpoints",
    "memtape checks every step, and calls no model with invented data": "disable_env_checking "
    "auto_wrap_old_gym_envs _validate_config _disable_initialize_loss_from_dummy_batch",
    "memtape takes the spaces from the environment": "observation_space action_space",
    "every action that memtape takes lies in its space": "clip_actions",
    "memtape deals whole segments anew in each epoch": "shuffle_batch_per_epoch",
    "memtape applies no Atari preprocessing": "preprocessor_pref *is_atari",
}

UNSUPPORTED = {
    "pass train(callback=...) a function of the metrics, or wrap the environment": "callbacks_*",
    "wrap the environment in gymnasium.wrappers.ClipReward": "clip_rewards",
    "memtape has no connectors; wrap the environment, or write an mt.Encoder": "*_connector "
    "add_default_connectors_* observation_fn",
    "memtape learns from its own rollouts only": "input* output* offline* prelearner*",
    "add your own terms with ppo.losses": "*learner_class learner_config_dict",
    "memtape trains with Adam": "optimizer _torch_*",
    "PPO needs sampled actions, and a critic": "explore exploration_config use_critic",
    "wrap the environment in gymnasium.wrappers.TimeLimit": "horizon soft_horizon no_done_at_end",
}

#: These come first for the learners that replay.
REPLAY_NOT_NEEDED = {
    "memtape divides rewards by the size of returns": "use_h_function h_function_epsilon",
    "a window starts from its stored state": "zero_init_states",
    "memtape replays every step equally often": "*prioritized_replay* worker_side_prioritization",
    "memtape's Adam has its own epsilon": "adam_epsilon",
}
REPLAY_UNSUPPORTED = {
    "memtape's DQN is always double and dueling": "double_q dueling",
    "memtape learns mean values, with no noise in its layers": "num_atoms noisy",
    "memtape's SAC always has two Q-functions, and a squashed Gaussian": "twin_q "
    "_use_beta_distribution _deterministic_loss",
    "memtape explores in its own way": "explore exploration_config",
    "add your own terms with dqn.losses or sac.losses": "*learner_class learner_config_dict "
    "before_learn_on_batch",
    "give demonstrations as a Minari dataset, with data": "input* output* offline* prelearner*",
}
