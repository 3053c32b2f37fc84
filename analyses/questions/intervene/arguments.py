"""`edits`, from Python and from a command line. The edits' own module is imported late, so that --help is quick."""

import json
from typing import Any

from interp.errors import NormscopeError
from interp.validation import as_list

_EXAMPLE = '{"add": {"pairs": "task.csv", "at": "NAME"}, "layer": 6, "at": "END"}'
EDITS_HELP = (
    f"Each edit as JSON, such as '{_EXAMPLE}'. Under add or replace, give a mean difference as there, or a vector's "
    '.npy file. Under replace, you may give components: \'{"replace": ["a9.h9", "m0.n1457"]}\'.'
)


def checked_edits(given: Any) -> Any:
    from interp.patching.edits import Edit

    edits = [] if given is None else as_list(given)
    if not all(isinstance(edit, Edit) for edit in edits):
        raise NormscopeError(f"edits must be an interp.Add or an interp.Replace, or a list of them, not {given!r:.80}.")
    return edits


def _typed_edit(text: str) -> Any:
    import numpy as np

    from interp.patching.edits import Add, MeanDifference, Replace

    try:
        settings = dict(json.loads(text))
        kind, target = (Add, settings.pop("add")) if "add" in settings else (Replace, settings.pop("replace"))
        if isinstance(target, dict):
            target = MeanDifference(**target)
        elif isinstance(target, str) and target.endswith(".npy"):
            target = np.load(target, allow_pickle=False)
        return kind(target, **settings)
    except NormscopeError:
        raise
    except (KeyError, TypeError, ValueError, OSError, EOFError) as error:
        raise NormscopeError(f"Cannot read the edit {text!r:.120} ({error}). Write one as '{_EXAMPLE}'.") from None


def typed_edits(texts: list[str]) -> list[Any]:
    return [_typed_edit(text) for text in texts]
