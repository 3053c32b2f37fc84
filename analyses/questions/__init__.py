"""One analysis in each folder: `__init__.py` declares it, and `question.py` measures and presents it."""
