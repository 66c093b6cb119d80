"""A module for each value of `data.name`, with a function `load(data, may_download)`."""
