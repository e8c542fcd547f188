"""One module per format, from a `Source` to `Fragment`s and from episodes to a file, and the parts that they share."""
