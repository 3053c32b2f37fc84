"""Find a user's files, and read their rows one at a time. Each format is parsed by its own library."""
