"""What a dataset's columns are called and hold, apart from any file."""
