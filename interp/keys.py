"""The one way to make a key for work that is kept for later."""

import hashlib
import json


def key_of(*inputs: object) -> str:
    """A digest of all that some work reads, given as JSON values. Twins and training runs are found again by it."""
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
