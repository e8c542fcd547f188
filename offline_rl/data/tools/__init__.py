"""What the data commands do: inspect, validate, convert, merge, split and filter."""
