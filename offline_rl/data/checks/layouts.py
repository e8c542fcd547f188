"""Checks of how rows make steps and episodes."""

from offline_rl.data.checks.check import Check

# The order of rows

AXES = Check(
    "axes",
    "The arrays have two leading axes, and nothing shows which of them is time: no next observations, step numbers, "
    "masks, end flags or gradual change of the observations.",
    "its arrays have two leading axes, {rows:,} by {columns:,}, and do not show which is time",
    "For [episodes, time] or [envs, time] use --assume time-second, and for [time, envs] --assume time-first",
)
SEVERAL_UNITS = Check(
    "several units",
    "A column such as `env_id` or `tank` changes within an episode, and the rows look like those of several "
    "environments. Either its values take turns and each has its own smooth observations, or they come in blocks "
    "between which the observations jump or the clock restarts.",
    "{column} changes inside an episode, as if the rows were of several environments or units",
    "To separate the environments or units, use --map {key}={column}. If each row does follow from the one before, "
    "use --assume as-is",
)
BACKWARDS = Check(
    "backwards",
    "A column of times decreases at more than a quarter of the rows within episodes.",
    "its times in {column} fall from row to row, so the rows are not in the order in which they happened",
    "Sort the rows with --time {column}, or keep the file's order with --assume as-is",
)
STEP_NUMBERS = Check(
    "clock",
    "The step number skips values at most rows, and the file has no next observations.",
    "its step number jumps from {before} to {after}, and likewise at most rows",
    "If that column is a clock and the rows follow each other, give it another name with --map clock=COLUMN. If the "
    "steps between are missing, use --assume as-is",
)
REUSED_IDS = Check(
    "reused ids",
    "Episodes are stored in blocks of rows, and an id appears in a second block. No end flag, step number or next "
    "observation shows whether that block continues the episode.",
    "episode {episode} comes back after the rows of others",
    "If the ids start again, add the column that tells the runs apart, as in --map eps_id=run,episode, or use "
    "--assume reused-ids. If the episode continues, use --assume as-is",
)

# Ends

UNMARKED_LIMIT = Check(
    "unmarked time limit",
    "No column marks time limits, and most entries of the observation jump at every multiple of one number of steps, "
    "as they would at a reset.",
    "its observations leap every {steps:,} steps, as at a time limit that no column marks",
    "If episodes end there, use --horizon {steps}. If they do not, use --assume as-is",
)
ONE_LENGTH = Check(
    "one length",
    "A single `done` flag ends every episode at the same length, which is at least 10 and is not a usual time limit "
    "(100, 150, 200 and so on). The file states no frame rate, and neither the last reward nor the last observation "
    "stands out.",
    "its done flag ends every episode after {steps:,} steps, as a time limit does, and also a game of one length",
    "For a time limit, use --horizon {steps}. If the task itself ends there, use --assume terminal",
)
TERMINAL_AT_THE_LIMIT = Check(
    "terminal at the time limit",
    "Every episode that reaches the time limit is flagged as terminated, though neither its last reward nor its last "
    "observation stands out.",
    "every episode that reaches the time limit is flagged as terminated",
    "If the flag is set at both terminations and time limits, use --map dones=COLUMN. If the episodes do terminate, "
    "use --assume as-is",
)
EARLY_TERMINAL = Check(
    "early terminal",
    "RLDS's `is_terminal` is set before an episode's last step.",
    "is_terminal is set before an episode's last step",
    "To end episodes there, use --map terminateds=is_terminal. To count the flag only on last rows, use --assume as-is",
)
REWARD_ON_LAST_ROW = Check(
    "reward on last row",
    "A row that RLDS's `is_last` marks as holding only the final observation has a reward.",
    "some is_last rows have a reward, though in RLDS they hold only the final observation",
    "If every last row is a step, use --map dones=is_last. If only those with a reward are steps, use --assume as-is. "
    "If a row holds the action and the reward that led to it, use --assume previous-action",
)

# Rows that are not steps

PADDING = Check(
    "padding",
    "The end of an episode is followed by rows that repeat one value or the end flag. Or episodes of equal length "
    "jump to rows of zeros or NaN without an end flag. Observations that slow down to zero pass.",
    "episodes end in rows that look like padding or a buffer's unfilled rows",
    "Leave the rows out with --assume padded, or say that they are steps with --assume as-is",
)
MASK = Check(
    "mask",
    "A column such as `mask` or `valid` marks rows that are neither padding nor the ends of episodes.",
    "{column} sets apart rows that do not look like padding",
    "If the column is true on real steps, use --map is_step={column}. If it is true on padding, use --map "
    "is_pad={column}. If it means neither, use --assume as-is",
)
UNFILLED = Check(
    "unfilled",
    "A replay buffer's counter is below its number of rows, but the rows past the counter are not zeros. A `length` "
    "or `count` that divides the number of rows, or equals an array's width, passes.",
    "its counters ({counters}) say that only {filled:,} of its {rows:,} rows are filled, but the others are not zeros",
    "Leave the rows past the counter out with --assume padded, or read all with --assume as-is",
)
RESET_ROWS = Check(
    "autoreset",
    "Every row after the end of an episode looks like the reset step of a vector environment: it has a reward of 0, "
    "more often than chance explains, or starts from the terminal observation.",
    "every row after an end looks like one on which a vector environment only resets, which is no step",
    "Leave those rows out with --assume autoreset, or say that they are steps with --assume as-is",
)

# Observations and actions

DUMMY_ACTIONS = Check(
    "dummy actions",
    "Every episode begins with an action and a reward of zero, more often than chance explains. Actions that rise "
    "gradually from zero pass, and so do those that explain the next observation better than the one in their own "
    "row.",
    "the first action of every episode is zero, like a dummy",
    "If a row holds the action and the reward that led to its observation, as in DrQ's files, use --assume "
    "previous-action. If it does not, use --assume as-is",
)
ACTION_OBSERVED = Check(
    "action observed",
    "`--map` names one column as both an observation and an action. A pattern such as `obs=AHU_*` skips the action "
    "column by itself.",
    "{column} is both observed and the action, so a policy would be shown what it is to choose",
    "Leave the column out of --map obs=..., or keep it with --assume as-is",
)
ACTION_UNITS = Check(
    "action units",
    "The actions may or may not be normalised to [-1, 1]. RLlib's actions neither fill that range nor show the bounds "
    "of `--env`, or a Stable-Baselines3 buffer is read without `--env`.",
    "{library} records actions normalised to [-1, 1] by default, and these may be so or in the environment's units",
    "Say which units they have with --action-units env, or with --action-units normalized and --env",
)
SET_POINTS = Check(
    "whole actions",
    "The action is one whole number that reaches 50 or more, and its values look like set points, not numbered "
    "choices: they lie far from zero, share a divisor or change by small amounts.",
    "its actions are whole numbers from {least:g} to {most:g}, which look more like set points than choices",
    "Say which they are with --actions continuous or --actions discrete",
)
KEY_ORDER = Check(
    "key order",
    "The file has flat vectors and was not written by RLlib, and `--env` has a Dict space whose keys are not declared "
    "in sorted order.",
    "its flat {column} may hold the Dict's keys in sorted order, as RLlib joins them, or in the declared order",
    "If gymnasium.spaces.flatten made the vectors, use --assume gymnasium-order. For sorted keys, use --assume as-is",
)
PROBABILITIES = Check(
    "probabilities",
    "`action_prob` holds a value of 0 or less, or a value above 1 for discrete actions.",
    "action_prob holds {value:g}, which is no probability of an action that was taken",
    "If the column holds logarithms, use --map action_logp=COLUMN. Otherwise correct it, or go without it with "
    "--assume as-is",
)
PICKLED = Check(
    "pickled",
    "An NPZ file holds its rewards, end flags or another known column as pickled objects.",
    "{column} holds pickled objects, which could run code",
    "Save the column as an array of numbers, or go without it with --assume as-is",
)
