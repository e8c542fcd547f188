"""Checks of the cells, labels and times of tables."""

from offline_rl.data.checks.check import Check

ENCODING = Check(
    "encoding",
    "Text is not UTF-8, and its other bytes are not the accents and signs of a Western language.",
    "it is not UTF-8, and as Windows-1252 it would read '{text}'",
    "Name its encoding, as in --encoding cp1251 or --encoding shift_jis, or save it as UTF-8",
)
ROW_NAMES = Check(
    "row names",
    "The rows of a CSV file have one cell more than its header, and do not start with R's quoted row numbers.",
    "the rows have one cell more than the header, so a column lacks its title",
    "If the first holds row names, as R writes them, use --assume as-is. Otherwise add the title",
)
UNCOMPUTED_FORMULAS = Check(
    "uncomputed formulas",
    "A column that is used holds formulas with no stored value, or only zeros in a workbook that asks to be computed.",
    "'{column}' holds formulas that were never computed",
    "Open the workbook in a spreadsheet program and save it. --assume as-is takes the values that are stored",
)
MERGED_OUTCOMES = Check(
    "merged outcomes",
    "A reward or an end flag stands in cells that are merged over several rows.",
    "'{column}' has merged cells, whose value may be that of each row or of one",
    "Give each row its own cell, or use --assume as-is to repeat the value in each",
)
SHEET_LEFT_OUT = Check(
    "sheet left out",
    "A sheet names no observations and actions, but has most titles of one that does, or its width and no header.",
    "the sheet '{sheet}' seems to continue '{other}', but does not name the same columns",
    "Give it the same header, or use --assume as-is to skip it",
)
MISSING_CODE = Check(
    "missing code",
    "An observation or action is -9999, 999.9, 65535 or a like code, and lies far outside its column's other values.",
    "{column} holds {code:g} among values from {low:g} to {high:g}, which looks like a code for a missing value",
    "If it is, use --missing cut or --missing hold. If it is a reading, use --assume as-is",
)
NOT_LABELS = Check(
    "not labels",
    "A text column holds numbers with a unit or currency, or times, or many texts that hardly recur.",
    "'{column}' holds {what}, such as '{example}', and not a set of labels",
    "{advice}. If each text is a category, use --assume as-is",
)
LABELS_FOR_ENVIRONMENT = Check(
    "labels for an environment",
    "Observations or actions hold labels, and `--env` names another environment than the file does.",
    "'{column}' holds labels, and nothing says which number the environment has for each",
    "Replace them with its numbers, or use --assume as-is to number them in this order: {labels}",
)
MIXED_DATES = Check(
    "mixed dates",
    "No one order of day, month and year fits all the dates.",
    "its dates are written in two ways, as in {first} and {second}, so day and month may be swapped in some",
    "Export them in one format, or use --assume as-is to read those that fit the usual order",
)
UNKNOWN_ZONE = Check(
    "unknown zone",
    "The times name several zones, one of which has no known offset.",
    "the time zone changes, and the offset of {zone} is not known",
    "Export the times in UTC or with offsets such as +02:00, or use --assume as-is to read them as local times",
)
REPEATED_HOUR = Check(
    "repeated hour",
    "An hour that came twice has half as many rows again as others, and their order does not tell the two apart.",
    "the clock was put back here, and the rows of the hour that came twice are shuffled together",
    "Export the times in UTC, or drop that hour with --missing cut",
)
CONFLICTING_FILES = Check(
    "conflicting files",
    "With `--time`, two files mostly differ in the period that they share. It is only a part of theirs, or half of the "
    "columns that vary are equal or move together, or one file's name is the other's with words added.",
    "its times overlap those of {other}, but it has other values",
    "If they are of different units, use --assume as-is, or --episode-per-file. If they are exports of one log, name "
    "only the newer file, or remove the outdated rows",
)
