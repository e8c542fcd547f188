"""Checks of the cells, labels and times of tables."""

from offline_rl.data.checks.check import Check

ENCODING = Check(
    "encoding",
    "A text file is not UTF-8, and does not look like a Western language in Windows-1252 either.",
    "it is not UTF-8, and as Windows-1252 it would read '{text}'",
    "Name its encoding, as in --encoding cp1251 or --encoding shift_jis, or save it as UTF-8",
)
ROW_NAMES = Check(
    "row names",
    "The rows of a CSV file have one cell more than its header, and do not start with R's quoted row numbers.",
    "the rows have one cell more than the header, so a column lacks its title",
    "If the first column holds row names, as R writes them, use --assume as-is. Otherwise add the title",
)
UNCOMPUTED_FORMULAS = Check(
    "uncomputed formulas",
    "A workbook column that is used holds formulas without stored results, or only zeros while the workbook is marked "
    "for recalculation.",
    "'{column}' holds formulas that were never computed",
    "Open the workbook in a spreadsheet program and save it. --assume as-is takes the values that are stored",
)
MERGED_OUTCOMES = Check(
    "merged outcomes",
    "A reward or an end flag is in a workbook cell that is merged over several rows.",
    "'{column}' has merged cells, whose value may be that of each row or of one",
    "Give each row its own cell, or use --assume as-is to repeat the value in each",
)
SHEET_LEFT_OUT = Check(
    "sheet left out",
    "A sheet has no observation and action columns, but seems to continue a sheet that does: it has most of the same "
    "titles, or the same width and no header.",
    "the sheet '{sheet}' seems to continue '{other}', but does not name the same columns",
    "Give the sheet the same header, or use --assume as-is to skip it",
)
MISSING_CODE = Check(
    "missing code",
    "An observation or action is -9999, 999.9, 65535 or a similar code for a missing value, and lies far outside the "
    "other values of its column.",
    "{column} holds {code:g} among values from {low:g} to {high:g}, which looks like a code for a missing value",
    "If the value is missing, use --missing cut or --missing hold. If it is a real reading, use --assume as-is",
)
NOT_LABELS = Check(
    "not labels",
    "A text column does not look like categories: it holds numbers with a unit or currency, times, or many texts that "
    "occur only once.",
    "'{column}' holds {what}, such as '{example}', and not a set of labels",
    "{advice}. If each text is a category, use --assume as-is",
)
LABELS_FOR_ENVIRONMENT = Check(
    "labels for an environment",
    "Observations or actions hold text labels, and `--env` names an environment that the file does not.",
    "'{column}' holds labels, and nothing says which number the environment has for each",
    "Replace the labels with the environment's numbers, or use --assume as-is to number them in this order: {labels}",
)
MIXED_DATES = Check(
    "mixed dates",
    "No single order of day, month and year fits all the dates.",
    "its dates are written in two ways, as in {first} and {second}, so day and month may be swapped in some",
    "Export the dates in one format, or use --assume as-is to read those that fit the usual order",
)
UNKNOWN_ZONE = Check(
    "unknown zone",
    "The times name several time zones, one of which has no known offset.",
    "the time zone changes, and the offset of {zone} is not known",
    "Export the times in UTC or with offsets such as +02:00, or use --assume as-is to read them as local times",
)
REPEATED_HOUR = Check(
    "repeated hour",
    "The hour that was repeated at the end of summer time has over 1.5 times the usual number of rows, and their "
    "order does not separate the two hours.",
    "the clock was put back here, and the rows of the hour that came twice are shuffled together",
    "Export the times in UTC, or drop that hour with --missing cut",
)
CONFLICTING_FILES = Check(
    "conflicting files",
    "With `--time`, two files have mostly different values in a period that they share, and one may be a corrected "
    "export of the other. The signs are that they overlap only in part, that half of the varying columns are equal or "
    "move together, or that one name is the other with words added.",
    "its times overlap those of {other}, but it has other values",
    "If the files are of different units, use --assume as-is, or --episode-per-file. If they are exports of one log, "
    "name only the newer file, or remove the outdated rows",
)
