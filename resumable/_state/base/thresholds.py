"""The sizes at which a scan reads a value in another way. They are part of the format, so none may change.

A checkpoint finds a thing again by the name that the scan gave it, and compares data by its hash. Both depend on these.
Under another value, a checkpoint from an earlier release would be refused. The fixture `python-thresholds` has a value
on each side of each.
"""

# What is large, and so is read only at a save. A large container of objects is a table, whose members have numbers.

LARGE_BYTES = 1 << 16
LARGE_ITEMS = 1000
#: The items of containers nested this deep count towards `LARGE_ITEMS`.
COUNTED_DEPTH = 3

# When a short container holds enough to be a table too. See `bulk.py`.

BULK_LEAST_ITEMS = 16
#: For plain data. Objects and arrays may be a model's, so `LARGE_ITEMS` is their limit.
BULK_MOST_CONTAINERS = 64
BULK_MOST_LOOKED_AT = 400
BULK_DEPTH = 8

# Inside a table. See `tables.py`.

#: A larger array gets a name of its own, so that it need not be written again when its neighbours change.
TABLE_ROW_BYTES = 256 << 10
#: Containers that all have the same length, up to this one, are taken for records, and each field gets a column.
TABLE_MOST_FIELDS = 32
#: This many texts of a column show whether they repeat.
TABLE_SAMPLED = 256

# How a value is encoded, and so what its hash is. See `tree.py` and `columns.py`.

MAX_DEPTH = 64
PACKED_LEAST_ROWS = 64
PACKED_ROW_BYTES = 1 << 16
#: A longer mapping is a table rather than a `state_dict`: it is packed, and its arrays lose their names.
MOST_NAMED_PAIRS = 100_000

# Names.

#: A longer path is shortened, or the paths along a chain of objects would take quadratic room.
LONGEST_PATH = 400
#: The form of a dictionary of transient arrays lists its keys, up to this many. See `transient.py`.
FORM_MOST_KEYS = 6

# The fingerprint of a loop's item. See `_data/fingerprints.py`.

ITEM_DEPTH = 6
ITEM_MOST_ITEMS = 1000
ITEM_MOST_PARTS = 20_000
#: A quick fingerprint only samples a larger array.
ITEM_SMALL_BYTES = 4096
