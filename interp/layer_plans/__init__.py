"""Running a model's layers in another order: the `Plan`, and generating or scoring under one."""
