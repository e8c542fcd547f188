"""What the learning benchmark runs."""

import re
from dataclasses import dataclass, field

DOOR = "gymnasium_robotics:AdroitHandDoorSparse-v1"
PICK_AND_PLACE, MAZE = "fetch:FetchPickAndPlace-v4", "gymnasium_robotics:PointMaze_Open-v3"
LSTM = {"model.use_lstm": True}

# Sets that the benchmark records for itself: environment, policy, share of random actions, episodes.
RECORDED = {
    "mountaincar-noisy": ("MountainCar-v0", "expert", 0.3, 20),
    "pendulum-weak": ("Pendulum-v1", "expert", 0.6, 20),
    "cartpole-random": ("CartPole-v1", "random", 0, 500),
    "pendulum-random": ("Pendulum-v1", "random", 0, 200),
    "reach": ("pixel_envs:Reach-v0", "pixel_envs:expert", 0, 50),
    "fetch-careless": (PICK_AND_PLACE, "fetch:teacher", 0.08, 25),
    "maze-play": (MAZE, "random", 0, 60),
    "cue": ("memory_tasks:Cue", "memory_tasks:CueExpert", 0, 200),
}


@dataclass(frozen=True)
class Row:
    algorithm: str
    env: str
    demos: str | None
    steps: int
    target: float | None = None
    """The return to reach, or the rate of success where the environment reports one."""
    options: dict = field(default_factory=dict, hash=False)
    label: str = ""
    seeds: tuple = (0, 1, 2)
    trains_with_env: bool = True
    init: "Row | None" = None
    """The row whose run of the same seed it starts from."""
    episodes: int = 100
    by_highest_reward: bool = False
    """Score an episode by its highest reward, as is usual on PushT."""

    @property
    def name(self):
        parts = (self.algorithm, re.split("[:/]", self.env)[-1], self.demos or "alone", self.steps, self.label)
        return "-".join(str(part).replace(" ", "_") for part in parts if part)


def variant(row, label, seeds=(0,), **changes):
    return Row(**vars(row) | {"label": label, "target": None, "seeds": seeds} | changes)


def baselines(row):
    """The same learner alone, with RLlib's constant weight and no recipe, and Stable-Baselines3 alone."""
    constant = {"imitation.weight": 10, "imitation.clone_updates": 0, "critic_warmup_steps": 0}
    if row.algorithm in ("ppo", "a3c"):
        constant["imitation.exploration_std"] = 0
    return {
        "without": variant(row, "", (0, 1, 2) if row.steps < 10_000 else (0,), demos=None),
        "weight 10": variant(row, "weight 10", options=constant),
        "SB3": variant(row, "sb3", demos=None),
    }


DEMONSTRATIONS = [
    Row("ppo", DOOR, "door-human", 600_000, 0.8),
    Row("ppo", "Hopper-v5", "hopper-medium", 100_000, 3000),
    Row("ppo", "LunarLander-v3", "lunarlander-noisy", 300_000, 260),
    Row("ppo", "Pendulum-v1", "pendulum-weak", 100_000, -180),
    Row("a3c", "MountainCar-v0", "mountaincar-noisy", 300_000, -120),
    Row("a3c", "LunarLander-v3", "lunarlander-noisy", 500_000, 220),
    Row("ddpg", "Pendulum-v1", "pendulum-weak", 6000, -175),
    Row("td3", "Pendulum-v1", "pendulum-weak", 6000, -175),
]

USELESS = [
    Row("ppo", "CartPole-v1", "cartpole-random", 150_000, 475),
    Row("td3", "Pendulum-v1", "pendulum-random", 30_000, -175),
]

HIDDEN_CARTPOLE = Row("ppo", "memory_tasks:cartpole_without_velocities", None, 300_000, 400, LSTM, "lstm")
HIDDEN_PENDULUM = Row("td3", "memory_tasks:pendulum_without_velocity", None, 50_000, -300, LSTM, "lstm")
CUES = [
    Row(name, "memory_tasks:Cue", "cue", steps, 0.95, LSTM, "lstm")
    for name, steps in (("bc", 1000), ("ppo", 4000), ("a3c", 4000))
]
LEARNERS = [
    Row("ppo", "MountainCar-v0", "mountaincar-noisy", 300_000, -115),
    Row("ppo", "CartPole-v1", None, 100_000, 475),
    Row("bc", "Hopper-v5", "hopper-medium", 30_000, 1300),
    Row("a3c", "CartPole-v1", None, 200_000, 400),
    Row("ddpg", "Pendulum-v1", None, 20_000, -175),
    Row("td3", "Pendulum-v1", None, 20_000, -175),
    Row("ppo", "Pendulum-v1", None, 200_000, -200),
    Row("examples.beta_policy:BetaPPO", "Pendulum-v1", None, 400_000, -250, {"num_envs": 8}),
    *(
        each
        for row in (HIDDEN_CARTPOLE, *CUES, HIDDEN_PENDULUM)
        for each in (row, variant(row, "no memory", options={}))
    ),
]


def without(row, ingredient, options):
    return variant(row, f"without {ingredient}", options=row.options | options)


PPO_DOOR, PPO_HOPPER, _, PPO_PENDULUM, A3C_CAR, _, _, TD3_PENDULUM = DEMONSTRATIONS
TD3_HOPPER = Row("td3", "Hopper-v5", "hopper-medium", 30_000, 3000)
ABLATIONS = [
    without(PPO_HOPPER, "cloning", {"imitation.clone_updates": 0}),
    without(PPO_HOPPER, "warm-up", {"critic_warmup_steps": 0}),
    without(PPO_HOPPER, "imitation loss", {"imitation.weight": 0}),
    without(PPO_HOPPER, "set exploration", {"imitation.exploration_std": 0}),
    without(A3C_CAR, "standardised advantages", {"standardize_advantages": False}),
    without(TD3_PENDULUM, "cloning", {"imitation.clone_updates": 0}),
    without(TD3_PENDULUM, "demonstrated rows", {"demo_fraction": 0}),
    without(TD3_PENDULUM, "imitation loss", {"imitation.weight": 0}),
    variant(TD3_PENDULUM, "with layer norm", (0, 1, 2), options={"critic_layer_norm": True}),
    without(TD3_HOPPER, "a trust region", {"trust_radius": 0}),
    without(TD3_HOPPER, "layer norm", {"critic_layer_norm": False}),
    without(TD3_HOPPER, "fast targets", {"n_step": 3, "tau": 0.005, "actor_lr": 1e-3}),
    without(PPO_DOOR, "observation noise", {"imitation.observation_noise": 0}),
]


def from_logs(algorithm, env, demos, steps, target, **more):
    return Row(algorithm, env, demos, steps, target, trains_with_env=False, **more)


TD3BC_HOPPER = from_logs("td3bc", "Hopper-v5", "hopper-medium", 30_000, 1200)
OFFLINE = [
    from_logs("marwil", "Hopper-v5", "hopper-medium", 30_000, 1200),
    from_logs("td3bc", "Pendulum-v1", "pendulum-random", 30_000, -250),
    TD3BC_HOPPER,
    from_logs("iql", "Hopper-v5", "hopper-medium", 30_000, 1200),
    from_logs("iql", "CartPole-v1", "cartpole-random", 10_000, 150),
    from_logs("cql", "CartPole-v1", "cartpole-random", 10_000, 150),
    from_logs("cql", "Hopper-v5", "hopper-medium", 30_000, 1200, seeds=(0,)),
    without(TD3BC_HOPPER, "n-step targets", {"n_step": 1}),
    without(TD3BC_HOPPER, "layer norm", {"critic_layer_norm": False}),
    variant(TD3BC_HOPPER, "with critic penalty", options={"critic_penalty": 1.0}),
]

FLOW_PUSHT = from_logs("flow", "gym_pusht:gym_pusht/PushT-v0", "pusht-human", 10_000, 0.9, by_highest_reward=True)
LONG_PUSHT = variant(FLOW_PUSHT, "longer", (0, 1, 2), steps=40_000)
CLONING = [
    FLOW_PUSHT,
    from_logs("flow", "kinder_envs:StickButton-v0", "stickbutton-human", 20_000, 0.5, episodes=30),
    from_logs("flow", "Hopper-v5", "hopper-medium", 15_000, 1400),
    from_logs("bc", "pixel_envs:Reach-v0", "reach", 3000, 0.9),
    from_logs("flow", "pixel_envs:Reach-v0", "reach", 3000, 0.9),
    LONG_PUSHT,
    without(FLOW_PUSHT, "smooth joins", {"model.chunks.smooth": False}),
    without(FLOW_PUSHT, "chunks", {"model.chunks.length": 1}),
    without(FLOW_PUSHT, "history", {"model.chunks.history": 1}),
    without(FLOW_PUSHT, "the flow head", {"model.chunks.sampling_steps": 0}),
]

NEAREST = {"imitation.reward": "nearest"}
OUTGROWING = [
    TD3_HOPPER,
    Row("sac", "Hopper-v5", "hopper-medium", 30_000, 3000),
    Row("sac", "Pendulum-v1", None, 10_000, -175),
    *(Row(name, DOOR, "door-human-sparse", 100_000, 0.9) for name in ("td3", "sac")),
    Row("dqn", "LunarLander-v3", "lunarlander-noisy", 60_000, 240),
    Row("dqn", "MountainCar-v0", "mountaincar-noisy", 30_000, -110),
    Row("ppo", "Hopper-v5", "hopper-one", 150_000, None, NEAREST, "nearest"),
    Row("ppo", "MountainCar-v0", "mountaincar-noisy", 100_000, -145, NEAREST, "nearest"),
    Row("ppo", "Hopper-v5", None, 100_000, 3000, label="from flow", init=CLONING[2]),
    Row("ppo", "sparse_tasks:pusht", None, 300_000, 0.9, label="from flow", init=LONG_PUSHT),
]

MAZE_PLAY = from_logs("bc", MAZE, "maze-play", 3000, 0.9)
GOALS = [
    Row("td3", PICK_AND_PLACE, "fetch-careless", 100_000, 0.9),
    Row("sac", "fetch:FetchReach-v4", None, 10_000, 1.0),
    MAZE_PLAY,
    without(MAZE_PLAY, "hindsight", {"hindsight.share": 0.0}),
]

SUITES = {
    "goals": GOALS,
    "outgrowing": OUTGROWING,
    "cloning": CLONING,
    "demonstrations": DEMONSTRATIONS,
    "useless": USELESS,
    "learners": LEARNERS,
    "offline": OFFLINE,
    "ablations": ABLATIONS,
}
