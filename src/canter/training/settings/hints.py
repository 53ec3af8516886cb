"""For editors, what `canter.train` takes. Written from the settings by `make api`."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TypedDict


class AnySettings(TypedDict, total=False):
    steps: float
    """steps to train for"""
    seed: float
    """seed of every random choice"""
    device: str | PathLike[str]
    """where the networks live: cpu, cuda, cuda:1, mps, or auto"""
    threads: float
    """torch's threads; 0 chooses by the work of an update"""
    learners: float
    """processes that share the envs and each batch, and average their gradients"""
    learner_timeout: float
    """seconds that a learner may wait for the others; 0 for no limit"""
    eval_every: float
    """steps between evaluations, whose best checkpoint is kept; 0 for none"""
    eval_episodes: float
    """episodes of each evaluation; 0 skips them"""
    eval_max_steps: float
    """steps after which an evaluation episode is cut short"""
    checkpoint_seconds: float
    """seconds between checkpoints"""
    tensorboard: bool
    """also log to TensorBoard, in the run folder"""
    wandb: bool
    """also log to Weights & Biases, in the project WANDB_PROJECT or canter"""
    init: str | PathLike[str]
    """a run whose weights to start from"""
    init_best: bool
    """take that run's best checkpoint, not its latest"""
    hook: str | Callable[..., object] | None
    """module:function, called with the training after each round"""
    hidden: Sequence[int]
    """widths of the hidden layers"""
    actor_hidden: Sequence[int] | None
    """those of the network that acts, in place of hidden"""
    critic_hidden: Sequence[int] | None
    """those of the critics, in place of hidden"""
    activation: str | PathLike[str]
    """between the layers"""
    layer_norm: bool
    """normalise each hidden layer before its activation"""
    vision: str | PathLike[str]
    """the convolutions for images; impala is deeper"""
    encoder: str | Callable[..., object] | None
    """module:function from the observation space to a network that gives features"""
    share_encoder: bool
    """give the actor and the critics one encoder, or the same convolutions"""
    actor_keys: Sequence[str]
    """entries of the observation that the actor sees: all, or policy or actor"""
    critic_keys: Sequence[str]
    """those that the critics see instead: the same, or critic"""
    init_skip: Sequence[str]
    """parts not to take from init"""
    env_kwargs: Mapping[str, object]
    """arguments for making the env, as in g=3.7"""
    wrappers: Sequence[str | Callable[..., object]]
    """to put around the env, innermost first: ClipAction, module:name(x=1)"""
    max_episode_steps: float
    """steps after which an episode is truncated; 0 leaves the env's own limit"""
    frame_stack: float
    """latest observations that the policy sees together"""
    eval_env: object
    """another env to evaluate in"""
    eval_env_kwargs: Mapping[str, object]
    """arguments for eval_env, or changes to env_kwargs for evaluation"""
    info_keys: Sequence[str]
    """entries of the info whose means at the ends of episodes are logged"""
    best_metric: str | PathLike[str]
    """what makes an evaluation the best: NAME for the most, min:NAME for the least"""
    normalize_observations: bool
    """standardise observations by their running statistics"""
    gamma: float
    """discount"""
    graphs: bool
    """replay each update and each choice of actions as a graph"""
    compile: bool
    """compile the update with torch.compile"""
    workers: float
    """processes that share the envs and act in them; 0 keeps the envs in this one"""
    ray: str | PathLike[str]
    """run the workers on the Ray cluster at this address: HOST:PORT, auto, or local to start one"""
    restarts: float
    """workers that may be replaced after a fault, before one stops the run"""
    worker_timeout: float
    """seconds that a worker may take over a batch; 0 for no limit"""
    memory: str | PathLike[str]
    """a recurrent layer, for envs that hide some state"""
    memory_size: float
    """its width"""
    remember_actions: bool
    """tell it each previous action too"""
    sequence_length: float
    """steps that its gradient reaches back over"""
    num_envs: float
    """envs stepped side by side"""
    rollout_steps: float
    """steps of each env between updates"""
    lr: float | str | Callable[[float], float]
    """Adam's learning rate, or its schedule"""
    anneal: bool
    """let the learning rate, and PPO's clip, fall linearly to 0"""
    max_grad_norm: float
    """longest gradient; 0 for no limit"""
    normalize_rewards: bool
    """divide rewards by the running deviation of the return"""
    clip_rewards: bool
    """learn from rewards clipped to [-1, 1]; returns are reported unclipped"""
    log_std_init: float
    """first log-deviation of continuous actions, bounds being 1"""
    noise_color: float
    """correlation in time of continuous exploration: 0 white, 1 pink, 2 red"""
    epochs: float
    """passes over each batch"""
    batch_size: float
    """samples in each gradient step"""
    clip_epsilon: float | str | Callable[[float], float]
    """how far the probability ratio may move from 1, or its schedule"""
    clip_value: float
    """how far a value may move in a round and still gain by it; 0 for no limit"""
    target_kl: float
    """a round's epochs end once the policy has moved by 1.5 times this KL; 0 for never"""
    desired_kl: float
    """adapt the learning rate so that the policy moves by about this KL; 0 for never"""
    minibatches: float
    """gradient steps in each epoch, in place of batch_size; 0 goes by that"""
    gae_lambda: float
    """lambda of the advantage estimate; 0.98 by default from 500,000 steps"""
    entropy_coeff: float | str | Callable[[float], float]
    """weight of the entropy bonus, or its schedule"""
    critic_coeff: float
    """weight of the critic's loss"""
    central_critic: bool
    """let the critic see each agent's team as well (MAPPO)"""
    critic_agents: float
    """most agents of each group that a central critic sees"""
    time_scale: float
    """how much faster than real time the scene runs"""
    no_graphics: bool
    """run the player without rendering, which cameras need"""
    env_parameters: str | PathLike[str]
    """the scene's environment parameters, as in gravity=9.8,mass=uniform:1:2"""
    num_areas: float
    """copies that the scene's TrainingAreaReplicator makes"""
    max_agents: float
    """slots for each behaviour, if more agents come than the probe sees"""
    probe_steps: float
    """steps taken at the start to find the behaviours and count their agents"""
    port: float
    """port to listen on; 0 takes 5004 for the Editor and free ones for players"""
    timeout: float
    """seconds to wait for Unity"""
    burn_in: float
    """steps before each sequence that only bring the memory up to date"""
    tau: float
    """share of the way that the target network moves at each of its updates"""
    updates_per_step: float
    """gradient steps for each env step"""
    warmup_steps: float
    """steps of random actions before the first update"""
    buffer_size: float
    """most transitions to keep"""
    n_steps: float
    """rewards to add up before bootstrapping"""
    prioritized: bool
    """replay transitions in proportion to their TD errors"""
    priority_alpha: float
    """exponent of the priorities"""
    priority_beta: float
    """first exponent of the importance weights, which rises to 1"""
    her: bool
    """in a goal env, also replay steps as if what they reached had been the goal"""
    her_strategy: str | PathLike[str]
    """whence those goals come"""
    her_goals: float
    """such steps for each that is replayed as it was"""
    target_interval: float
    """env steps between updates of the target network"""
    loss: str | PathLike[str]
    """of the TD error"""
    double: bool
    """choose the next action by the network, and value it by the target"""
    final_epsilon: float
    """last chance of a random action; the first is 1"""
    exploration_fraction: float
    """share of the steps over which that chance falls"""
    quantiles: float
    """quantiles of each action's return to learn, as in QR-DQN; 0 learns its mean"""
    dueling: bool
    """learn a state's value and its actions' advantages in two streams"""
    q_lambda: float
    """lambda of the returns that the values learn"""
    noise: float
    """deviation of the exploration noise, bounds being 1"""
    noise_type: str | PathLike[str]
    """ou is correlated in time"""
    actor_delay: float
    """gradient steps for each that also moves the actor and the targets"""
    target_noise: float
    """deviation of the noise on the target's action"""
    target_noise_clip: float
    """limit of that noise"""
    alpha: float
    """first weight of the entropy"""
    fixed_alpha: bool
    """keep that weight, rather than learn it"""
    critics: float
    """Q-networks"""
    target_entropy_per_dim: float
    """entropy to keep for each continuous action"""
    target_entropy_weight: float
    """share of their greatest entropy that discrete actions keep"""
    critic_output: str | PathLike[str]
    """what a critic says of the return"""
    dropped_quantiles: float
    """highest quantiles that the target leaves out, for each critic"""
    atoms: float
    """values whose chances a categorical critic gives"""
    value_limit: float
    """those values lie within plus and minus this"""
    batch_norm: str | PathLike[str]
    """of the inputs, and before or after each activation"""
    renorm_after: float
    """gradient steps after which batch norm becomes renormalisation; 0 for never"""
    unit_weights: str | PathLike[str]
    """layers whose units keep weights of length 1"""
    joint_batch: bool
    """pass each step and its next through the critics together, for batch norm"""
    target_network: bool
    """bootstrap from slow copies of the critics, rather than from themselves"""
    adam_beta1: float
    """decay of Adam's mean gradient"""
    target_critics: float
    """random Q-networks whose least value is the target"""
    dataset: str | PathLike[str]
    """a Minari id, or the folder of a saved buffer"""
    cql_weight: float
    """weight of the penalty on actions outside the data"""
    sampled_actions: float
    """actions drawn from each of the penalty's three sources"""
    expectile: float
    """which expectile of Q the value follows"""
    temperature: float
    """how sharply actions are weighted by their advantage; 0 clones the data"""
    alignment: str | PathLike[str]
    """when a .demo's actions were taken, beside its observations"""
    validation_fraction: float
    """share of the data held out; the weights that fit it best are kept. 0 keeps the last"""
    group: str | PathLike[str]
    """the group or behaviour that the clone plays, if several could be meant"""
    prompts: object
    """file of prompts: .jsonl, .json, .csv, .tsv, .parquet or .txt"""
    reward: str | Callable[..., object] | Sequence[str | Callable[..., object]]
    """module:function that scores replies; repeat it for several"""
    reward_weights: Sequence[float]
    """weight of each reward in their sum; 1 by default"""
    eval_prompts: object
    """held-out prompts to evaluate on, in place of the training prompts"""
    tools: str | Callable[..., object] | Sequence[str | Callable[..., object]]
    """module:function that the model may call; repeat it for several"""
    max_turns: float
    """most turns of the model in a reply that calls tools; 0 for no limit"""
    call_workers: float
    """threads that run rewards and tools side by side; async ones need none"""
    call_timeout: float
    """seconds that a call of a reward or a tool may take; 0 for no limit"""
    system_prompt: str | PathLike[str]
    """the system's message, for prompts that have none"""
    chat_template_kwargs: Mapping[str, object]
    """arguments for the chat template, as in enable_thinking=false"""
    chat: bool
    """give text as a user's message, if the model has a chat template"""
    prefill: str | PathLike[str]
    """words that every reply starts with"""
    prompts_per_step: float
    """prompts in a batch"""
    group_size: float
    """replies to each prompt"""
    dynamic_sampling: bool
    """replace groups whose rewards are all equal with new prompts"""
    dynamic_rounds: float
    """most rounds of sampling in such a step"""
    max_new_tokens: float
    """longest reply, with any results of tools"""
    lr_warmup_steps: float
    """first steps, over which the learning rate rises to its value"""
    loss_type: str | PathLike[str]
    """how tokens are clipped and averaged"""
    scale_rewards: str | PathLike[str]
    """whose standard deviation divides the advantages"""
    mask_truncated: bool
    """leave replies that were cut short out of the loss"""
    clip_epsilon_high: float
    """how far it may rise, or for cispo its cap; 0 for clip_epsilon, or 5"""
    kl_coeff: float
    """weight of the KL divergence from the model as it was"""
    kl_correction: bool
    """multiply the KL term by the probability ratio, as TRL does"""
    micro_batch_tokens: float
    """tokens in one backward pass; fewer need less memory"""
    lora: bool
    """train low-rank adapters on every linear layer, in place of all the weights"""
    lora_rank: float
    """rank of the adapters"""
    bf16: bool
    """compute in bfloat16, with the weights still in float32"""
    log_samples: float
    """replies of each step that go to samples.jsonl and the loggers"""
