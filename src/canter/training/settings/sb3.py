"""What to say to someone who gives an argument of Stable-Baselines3, its contrib package or its zoo."""

import re
from collections.abc import Callable, Collection

_SDE = (
    "Canter has no gSDE. Its noise lasts as {noise_color} says.",
    "Canter has no gSDE. Its noise lasts with {noise_type} = ou.",
    "Canter has no gSDE.",
)
_LOGS = "A run logs about 200 rows to metrics.jsonl in its folder. In Python, progress= says whether they are shown."
# For each group of names, advice that names settings in braces. The first whose settings the algorithm has is given.
_ADVICE: dict[str, tuple[str, ...]] = {
    "total_timesteps n_timesteps n": ("Here it is {steps}.",),
    "learning_rate lr_schedule": ("Here it is {lr}, which takes a schedule too.",),
    "n_steps": (
        "On-policy it is the length of a rollout, which here is {rollout_steps}. "
        "Canter has n_steps only off-policy, for n-step returns.",
    ),
    "n_envs": ("Here it is {num_envs}.",),
    "n_epochs": ("Here it is {epochs}.", "For more gradient steps, raise {updates_per_step}."),
    "clip_range": ("Here it is {clip_epsilon}.",),
    "clip_range_vf": ("Here it is {clip_value}.",),
    "vf_coef": ("Here it is {critic_coeff}.",),
    "ent_coef": (
        "Here it is {entropy_coeff}.",
        "Here it is {alpha}, which is learnt from that first value unless {fixed_alpha} is set.",
        "Here it is {alpha}, which is learnt from that first value.",
    ),
    "target_entropy": ("It is always minus the action's size. To choose the weight, set {alpha} and {fixed_alpha}.",),
    "learning_starts": ("Here it is {warmup_steps}.",),
    "train_freq": ("Here it is {rollout_steps}, and {updates_per_step} is gradient_steps / (train_freq x n_envs).",),
    "gradient_steps": ("Set {updates_per_step} to gradient_steps / (train_freq x n_envs), or to 1 for -1.",),
    "target_update_interval": ("Here it is {target_interval}.", "The targets move at every update, by {tau}."),
    "exploration_final_eps": ("Here it is {final_epsilon}.",),
    "exploration_initial_eps": ("The first chance is always 1, and falls to {final_epsilon}.",),
    "action_noise": (
        "Give its deviation as {noise}, and its kind as {noise_type}.",
        "This policy explores by its entropy, whose weight is {alpha}.",
    ),
    "noise_std": ("Here it is {noise}.",),
    "policy_delay": ("Here it is {actor_delay}.",),
    "target_policy_noise": ("Here it is {target_noise}.",),
    "n_critics": ("Here it is {critics}.", "The number is fixed, but for sac and redq, which have `critics`."),
    "policy": ("The network follows from the observation space. For one of your own, give {encoder}.",),
    "policy_kwargs": (
        "Its entries are settings of their own: net_arch is {hidden}, activation_fn is {activation}, and "
        "features_extractor_class is {encoder}.",
    ),
    "net_arch": ("Here it is {hidden}, or {actor_hidden} for pi and {critic_hidden} for vf and qf.",),
    "activation_fn": ("Here it is {activation}.",),
    "features_extractor_class features_extractor": ("Here it is {encoder}.",),
    "features_extractor_kwargs features_dim": ("Give {encoder} with its arguments: a partial, or module:Name(x=1).",),
    "share_features_extractor": ("Here it is {share_encoder}.",),
    "normalize_images": ("The built-in convolutions scale pixels themselves. For other ways, give {encoder}.",),
    "batch_norm batch_norm_momentum batch_norm_eps renorm_warmup_steps": ("The nearest here is {layer_norm}.",),
    "normalize vec_normalize": (
        "Here it is {normalize_observations} and {normalize_rewards}.",
        "Here it is {normalize_observations}.",
    ),
    "norm_obs": ("Here it is {normalize_observations}.",),
    "clip_obs clip_reward": ("The limits of VecNormalize are not settings here.",),
    "norm_reward": ("Here it is {normalize_rewards}.",),
    "normalize_advantage": ("PPO always normalises advantages, and A2C never does.",),
    "env_wrapper vec_env_wrapper wrapper_class wrapper_kwargs": ("Here it is {wrappers}, as in module:Name(x=1).",),
    "n_stack": ("Here it is {frame_stack}.",),
    "max_episode_length": ("Here it is {max_episode_steps}.",),
    "vec_env vec_env_cls vec_env_kwargs": ("For envs in other processes, set {workers}.",),
    "monitor_kwargs info_keywords": ("Every episode is logged. Name entries of the info in {info_keys}.",),
    "callback": ("Here code runs in training as {hook}. canter.train's callback= only gets the rows of metrics.",),
    "eval_freq": ("Here it is {eval_every}, counted over all envs.",),
    "n_eval_episodes": ("Here it is {eval_episodes}.", "Here it is {episodes}."),
    "n_eval_envs": ("Evaluation chooses how many envs it plays in.",),
    "deterministic stochastic": ("Evaluation is always deterministic. A loaded agent's act can sample.",),
    "render no_render": ("To film an episode, give {video}.", "To film an episode, give canter eval a --video."),
    "save_freq": ("Checkpoints are saved by time: {checkpoint_seconds}.",),
    "save_replay_buffer": ("Every checkpoint has its replay buffer.",),
    "tensorboard_log tb_log_name tb": ("Switch on {tensorboard}, which writes into the run's folder.",),
    "num_threads": ("Here it is {threads}.",),
    "trained_agent": ("To start from a run's weights, give {init}. To carry a run on, use resume.",),
    "reset_num_timesteps": ("To carry a run on, use resume. To start anew from its weights, give {init}.",),
    "load_best": ("Here it is {best}.",),
    "log_folder save_path best_model_save_path log_path": ("All of a run goes into one folder: `out`.",),
    "conf_file conf hyperparams params": ("Give each setting by its name, or a TOML file of them as `config`.",),
    "algo env env_id": ("The algorithm and then the env come first, without names.",),
    "gym_packages": ("Name the package in the env, as in package:Env-v0.",),
    "optimize_hyperparameters optimize": ("Here a search is a command of its own: canter tune.",),
    "n_trials max_total_trials": ("In canter tune, it is `trials`.",),
    "n_evaluations": ("In canter tune, set {eval_every}.",),
    "sampler pruner n_startup_trials": ("canter tune always samples by TPE, and prunes by the median.",),
    "storage study_name optimization_log_path": ("A search is kept in its folder, `out`, and carried on from there.",),
    "track wandb_project_name wandb_entity wandb_tags": ("Switch on {wandb}, which reads WANDB_PROJECT and its like.",),
    "n_jobs": ("In canter tune, and with several seeds, it is `jobs`.",),
    "verbose progress_bar log_interval stats_window_size": (_LOGS,),
    "use_sde sde_sample_freq use_sde_at_warmup use_expln full_std clip_mean squash_output": _SDE,
    "log_std_init": ("It is a setting only of ppo, a2c and reinforce.",),
    "optimizer_class optimizer_kwargs use_rms_prop rms_prop_eps": ("The optimiser is always Adam, at the rate {lr}.",),
    "ortho_init": ("The first weights are no setting. To take them from a run, give {init}.",),
    "replay_buffer_class replay_buffer_kwargs": (
        "The buffer follows from {buffer_size}, {n_steps}, {prioritized} and {her}.",
    ),
    "rollout_buffer_class rollout_buffer_kwargs optimize_memory_usage": ("The storage is chosen for you.",),
    "use_masking": ("An env's action mask is always used.",),
    "n_sampled_goal": ("Here it is {her_goals}, with {her}.",),
    "goal_selection_strategy": ("Here it is {her_strategy}, with {her}.",),
    "online_sampling model_class": ("Hindsight replay is {her}, and always relabels as it samples.",),
    "lstm_hidden_size": ("Here it is {memory_size}, with {memory} = lstm.",),
    "shared_lstm enable_critic_lstm": ("The critic has its own {memory} unless {share_encoder} is set.",),
    "n_lstm_layers lstm_kwargs": ("A {memory} is one layer, of {memory_size} units.",),
    "n_quantiles": ("Here it is {quantiles}.",),
    "top_quantiles_to_drop_per_net": ("Here it is {dropped_quantiles}.",),
    "cg_max_steps cg_damping line_search_shrinking_factor line_search_max_iter n_critic_updates sub_sampling_factor": (
        "It belongs to TRPO, which Canter does not have. The nearest is ppo with `target_kl`.",
    ),
    "n_delta n_top delta_std zero_policy alive_bonus_offset async_eval with_bias": (
        "It belongs to ARS, which Canter does not have.",
    ),
}
NAMES = {name: advice for names, advice in _ADVICE.items() for name in names.split()}


def sb3_hint(name: str, known: Collection[str], spelt: Callable[[str], str] = str) -> str:
    """What stands for that name among the `known` settings, as they are `spelt`. It is "" unless it is SB3's."""
    if name not in NAMES:
        return ""
    fitting = (text for text in NAMES[name] if all(each in known for each in re.findall(r"{(\w+)}", text)))
    advice = next(fitting, "It has no counterpart here.")
    return "That is Stable-Baselines3's name. " + re.sub(r"[{`](\w+)[}`]", lambda found: spelt(found[1]), advice)
