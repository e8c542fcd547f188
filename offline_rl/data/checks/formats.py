"""Checks of files against what their format states, and of files against each other."""

from offline_rl.data.checks.check import Check

UNREAD_FILE = Check(
    "unread file",
    "A folder or an archive holds a broken link, or a file that may hold steps but is in no known format.",
    "it may hold steps, but cannot be read: {reason}",
    "If it holds no steps, move it away, name the other files with a pattern such as 'FOLDER/*.csv', or use --assume "
    "as-is",
)
MISSING_CHUNK = Check(
    "missing chunk",
    "A Zarr array lacks a chunk, which would be read as the fill value, and the stored rows around the chunk do not "
    "hold that value.",
    "the chunk of {array} at row {row:,} is missing, and the stored rows give no sign that it held only {fill}",
    "Copy the store again. If the chunk did hold only the fill value, use --assume as-is",
)
STATED_COUNTS = Check(
    "stated counts",
    "A LeRobot dataset's tables hold other episodes or lengths than its `meta` folder lists.",
    "the dataset is incomplete or was edited: it lists {listed}, but its tables hold {found}",
    "Copy or download the dataset again. To read the rows that are there, use --assume as-is",
)
MISSING_CAMERAS = Check(
    "missing cameras",
    "A LeRobot dataset lists cameras, and has none of their videos or images.",
    "it was copied without its videos or images, so it lacks {cameras}",
    "Copy or download them. To go without, use --map obs=observation.state",
)
MISSING_BAG_FILE = Check(
    "missing bag file",
    "A ROS 2 bag lacks a file that its `metadata.yaml` lists.",
    "the bag is incomplete: it lacks {file}",
    "Copy the bag again. To read the files that are there, use --assume as-is",
)
MULTI_STEP = Check(
    "multi-step",
    "The column `steps_to_next_obs`, which TorchRL's `MultiStep` adds, is above 1.",
    "its rows are not single steps: TorchRL's MultiStep has summed their rewards, and moved their next observations "
    "up to {steps} steps ahead (steps_to_next_obs)",
    "Save the steps without MultiStep, and train with --set n_step={steps}. To clone from them, use --assume as-is",
)
RATES = Check(
    "rates differ",
    "Datasets that are being joined state frame rates that differ by more than 1%.",
    "it has {rate:g} steps a second (fps), and other data has {other:g}, so an action does not mean the same in both",
    "Bring them to one rate with --time timestamp --every {slowest:g}s, or join them with --assume as-is",
)
ORDER = Check(
    "order of entries",
    "Data without entry names is joined to data with names, and the ranges of its values suggest that entries have "
    "changed places.",
    "the {part} of {source} have no names, and their ranges contradict the order {names}: entry {entry} is about "
    "{median:.4g}, like '{like}' and unlike '{unlike}'",
    "Put the entries in the order of the named data, or give them names with --map. If the order is right, use "
    "--assume as-is",
)
