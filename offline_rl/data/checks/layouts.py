"""Checks of how rows make steps and episodes."""

from offline_rl.data.checks.check import Check

# The order of rows

AXES = Check(
    "axes",
    "Arrays have two leading axes, and no next observations, step numbers, masks, end flags or drift of the "
    "observations show which is time.",
    "its arrays have two leading axes, {rows:,} by {columns:,}, and do not show which is time",
    "For [episodes, time] or [envs, time] use --assume time-second, and for [time, envs] --assume time-first",
)
SEVERAL_UNITS = Check(
    "several units",
    "A column such as `env_id` or `tank` changes inside episodes: in turns, with each value's observations following "
    "each other, or in blocks, between which the observations leap or the clock starts again.",
    "{column} changes inside an episode, as if the rows were of several environments or units",
    "If they are, use --map {key}={column}; if each row follows from the one before, --assume as-is",
)
BACKWARDS = Check(
    "backwards",
    "A column of times falls at over a quarter of the rows inside episodes.",
    "its times in {column} fall from row to row, so the rows are not in the order in which they happened",
    "Order them with --time {column}, or keep the file's order with --assume as-is",
)
STEP_NUMBERS = Check(
    "clock",
    "The step number jumps at most rows, and the file has no next observations.",
    "its step number jumps from {before} to {after}, and likewise at most rows",
    "If that column is a clock and the rows follow each other, give it another name with --map clock=COLUMN. If the "
    "steps between are missing, use --assume as-is",
)
REUSED_IDS = Check(
    "reused ids",
    "Episodes lie in blocks of rows, and an id comes back without an end flag, a step number or a next observation "
    "to tell whether its episode goes on.",
    "episode {episode} comes back after the rows of others",
    "If the numbers start again, add the column that tells the runs apart, as in --map eps_id=run,episode, or use "
    "--assume reused-ids. If that episode goes on, use --assume as-is",
)

# Ends

UNMARKED_LIMIT = Check(
    "unmarked time limit",
    "No column marks time limits, and most entries of the observation leap at each multiple of one number of steps.",
    "its observations leap every {steps:,} steps, as at a time limit that no column marks",
    "If episodes end there, use --horizon {steps}; if not, --assume as-is",
)
ONE_LENGTH = Check(
    "one length",
    "A lone `done` ends every episode at one length of 10 or more, which is not one of 100, 150, 200 and so on. The "
    "file states no frame rate, and neither the last reward nor the last observation marks an end.",
    "its done flag ends every episode after {steps:,} steps, as a time limit does, and also a game of one length",
    "For a time limit use --horizon {steps}; if the task ends there, --assume terminal",
)
TERMINAL_AT_THE_LIMIT = Check(
    "terminal at the time limit",
    "Every episode that reaches the time limit is flagged as terminated, though neither its last reward nor its "
    "last observation marks an end.",
    "every episode that reaches the time limit is flagged as terminated",
    "If that flag is set at both kinds of end, use --map dones=COLUMN; if they do terminate, --assume as-is",
)
EARLY_TERMINAL = Check(
    "early terminal",
    "RLDS's `is_terminal` is set before an episode's last step.",
    "is_terminal is set before an episode's last step",
    "To end episodes there, use --map terminateds=is_terminal; to count it only on last rows, --assume as-is",
)
PAID_LAST_ROW = Check(
    "paid last row",
    "A row that RLDS's `is_last` marks as a final observation has a reward.",
    "some is_last rows have a reward, though in RLDS they hold only the final observation",
    "If every last row is a step, use --map dones=is_last; if only the paid ones, --assume as-is. If a row holds the "
    "action and the reward that led to it, use --assume previous-action",
)

# Rows that are no steps

PADDING = Check(
    "padding",
    "Rows of one value or of end flags follow an episode's end, or episodes of one length leap into rows of zeros "
    "or NaN without an end flag. Coming to rest at zero is no leap.",
    "episodes end in rows that look like padding or a buffer's unfilled rows",
    "Leave them out with --assume padded, or say that they are steps with --assume as-is",
)
MASK = Check(
    "mask",
    "A column such as `mask` or `valid` sets apart rows that are neither filler nor the ends of episodes.",
    "{column} sets apart rows that do not look like padding",
    "If it is true on real steps, use --map is_step={column}; if on padding, --map is_pad={column}; if neither, "
    "--assume as-is",
)
UNFILLED = Check(
    "unfilled",
    "A buffer's counter is below its number of rows, and the further rows are not zeros. A `length` or "
    "`count` that divides the rows or equals a width passes.",
    "its counters ({counters}) say that only {filled:,} of its {rows:,} rows are filled, but the others are not zeros",
    "Leave those out with --assume padded, or read all with --assume as-is",
)
RESET_ROWS = Check(
    "autoreset",
    "Every row after an end pays 0, more often than chance explains, or starts from the terminal observation.",
    "every row after an end looks like one on which a vector environment only resets, which is no step",
    "Leave those out with --assume autoreset, or say that they are steps with --assume as-is",
)

# Observations and actions

DUMMY_ACTIONS = Check(
    "dummy actions",
    "Every episode begins with an action and a reward of zero, more often than chance explains. The actions neither "
    "rise gently from there nor explain the next observation better than their own row's.",
    "the first action of every episode is zero, like a dummy",
    "If a row holds the action and the reward that led to its observation, as in DrQ's files, use --assume "
    "previous-action; if not, --assume as-is",
)
ACTION_OBSERVED = Check(
    "action observed",
    "`--map` names one column as both an observation and an action. A pattern leaves such a column out by itself.",
    "{column} is both observed and the action, so a policy would be shown what it is to choose",
    "Leave it out of --map obs=..., or keep it with --assume as-is",
)
ACTION_UNITS = Check(
    "action units",
    "RLlib's actions neither fill [-1, 1] nor show the bounds of an environment that has other bounds, or "
    "Stable-Baselines3's scaled actions come without an environment.",
    "{library} records actions normalised to [-1, 1] by default, and these may be so or in the environment's units",
    "Say which with --action-units env, or with --action-units normalized and --env",
)
SET_POINTS = Check(
    "whole actions",
    "A single action is whole numbers up to 50 or more, which lie far from zero, share a divisor or change by small "
    "amounts, as numbered choices do not.",
    "its actions are whole numbers from {least:g} to {most:g}, which look more like set points than choices",
    "Say which they are with --actions continuous or --actions discrete",
)
KEY_ORDER = Check(
    "key order",
    "Flat vectors that RLlib did not write are read for a Dict whose keys `--env` does not declare in sorted order.",
    "its flat {column} may hold the Dict's keys in sorted order, as RLlib joins them, or in the declared order",
    "If gymnasium.spaces.flatten made it, use --assume gymnasium-order; for sorted keys, --assume as-is",
)
PROBABILITIES = Check(
    "probabilities",
    "`action_prob` holds a value that is not above 0 or, for discrete actions, is above 1.",
    "action_prob holds {value:g}, which is no probability of an action that was taken",
    "If the column holds logarithms, use --map action_logp=COLUMN. Otherwise correct it, or go without it with "
    "--assume as-is",
)
PICKLED = Check(
    "pickled",
    "An NPZ file holds its rewards, end flags or another known column as pickled objects.",
    "{column} holds pickled objects, which could run code",
    "Save it as an array of numbers, or go without it with --assume as-is",
)
