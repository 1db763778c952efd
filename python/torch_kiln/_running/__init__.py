"""A compiled `Model` as plain data, and what makes it callable."""
