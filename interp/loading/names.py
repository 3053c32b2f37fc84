"""From `source[@revision][:recipe]` to a folder on disk."""

import os
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from tqdm import tqdm

from interp.errors import NormscopeError
from interp.models.formats.checkpoint import ADAPTER, ADAPTER_WEIGHTS, MANIFEST, has_weights, weight_files
from interp.progress import bar_options

_PAPER = {"small": ("gpt2", 300), "medium": ("gpt2-medium", 500), "large": ("gpt2-large", 600), "xl": ("gpt2-xl", 800)}


@dataclass(frozen=True)
class Published:
    repository: str
    original: str


#: Baroni et al.'s checkpoints (arXiv 2507.02559), with their fine-tuned controls, and Apollo's (arXiv 2409.13710).
PUBLISHED = {
    f"paper-{size}-{variant}": Published(f"schaeff/gpt2-{size}_{tag}{step}", original)
    for size, (original, step) in _PAPER.items()
    for variant, tag in (("ln-free", "LNFree"), ("vanilla", "vanilla"))
} | {"apollo-ln-free": Published("apollo-research/gpt2_noLN", "gpt2")}

_TOKENIZER_FILES = [
    "config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
]
_MODEL_FILES = ["model*.safetensors", "model.safetensors.index.json", ADAPTER, ADAPTER_WEIGHTS[0], MANIFEST]
_PICKLED_FILES = ["pytorch_model*.bin", "pytorch_model.bin.index.json", ADAPTER_WEIGHTS[1]]


class _SlowOnly(tqdm):
    """A bar that stays hidden when the files are already cached."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*args, **options | bar_options())

    def refresh(self, *args: Any, **options: Any) -> None:
        if self.n:  # Setting a description would draw the bar at once.
            super().refresh(*args, **options)


@dataclass(frozen=True)
class Name:
    source: str
    revision: str | None = None
    recipe: str | None = None

    @classmethod
    def parse(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Name":
        """An existing path wins, even if it holds `@` or `:`."""
        source, recipe, inline = os.fspath(name), None, None
        if not _exists(source) and (match := re.fullmatch(r"(.+):([^/\\:]*)", source, re.DOTALL)):
            source, recipe = match.groups()
        if not _exists(source) and (match := re.fullmatch(r"([^@]+)@(.+)", source)):
            source, inline = match.groups()
        if inline and revision and inline != revision:
            raise NormscopeError(f"{name} names the revision {inline!r}, but revision={revision!r}. Give one.")
        return cls(source, inline or revision, recipe)

    @property
    def base(self) -> str:
        return self.source + (f"@{self.revision}" if self.revision else "")

    def __str__(self) -> str:
        return self.base + (f":{self.recipe}" if self.recipe else "")

    @property
    def published(self) -> Published | None:
        if _exists(self.source):
            return None
        by_repository = {entry.repository: entry for entry in PUBLISHED.values()}
        return (PUBLISHED | by_repository).get(self.source)


def _exists(source: str) -> bool:
    return os.path.exists(os.path.expanduser(source))  # noqa: PTH110, PTH111  (Path("") is the current folder.)


def fetch(name: Name, *, weights: bool = True) -> tuple[Path, str | None]:
    """The folder that holds a checkpoint, and its commit if it came from the Hub."""
    if _exists(name.source):
        folder = Path(name.source).expanduser()
        if not folder.is_dir():
            raise NormscopeError(f"{folder} is a file. Pass the folder that holds the checkpoint's config.json.")
        if name.revision:
            raise NormscopeError(f"{folder} is a folder, so it has no revision {name.revision!r}.")
        return folder, None
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name.source):
        raise NormscopeError(f"There is no folder {name.source!r}, and that is not a Hub name.")
    folder = _snapshot(name, _TOKENIZER_FILES + (_MODEL_FILES if weights else []), weights)
    if weights and not (
        weight_files(folder) or has_weights(folder)
    ):  # Many repositories have both forms, and one is enough.
        folder = _snapshot(name, _PICKLED_FILES, weights)
    return folder, folder.name


def _snapshot(name: Name, patterns: list[str], weights: bool) -> Path:
    repository = name.published.repository if name.published else name.source
    try:
        found = snapshot_download(
            repository, revision=name.revision, allow_patterns=patterns, ignore_patterns="*/*", tqdm_class=_SlowOnly
        )
    except Exception as error:  # The client raises its own errors and its HTTP library's, with no common base.
        if not (found := getattr(error, "snapshot_path", "")):
            raise NormscopeError(_explain(name, repository, error)) from None
        # Offline, the client wants every file that the patterns match. transformers caches only those that it reads.
        if weights and not has_weights(Path(found)):
            raise NormscopeError(
                f"The Hub cannot be reached, and its cache has only a part of {name.base}. Load it once online."
            ) from None
    return Path(found)


def _explain(name: Name, repository: str, error: Exception) -> str:
    if isinstance(error, RevisionNotFoundError):
        return f"{repository} has no revision {name.revision!r}."
    if isinstance(error, GatedRepoError):
        return f"{repository} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
    root = error if hasattr(error, "response") else error.__cause__ or error
    status = getattr(getattr(root, "response", None), "status_code", None)
    cause = f"HTTP {status}" if status else type(root).__name__
    if name.published:
        return (
            f"The published checkpoint {name.base} ({repository}) could not be downloaded ({cause}). "
            f"'{name.published.original}:ln-free' makes normscope's own LN-free twin, which is a different model."
        )
    close = get_close_matches(name.source, PUBLISHED, n=1, cutoff=0.75)
    advice = "Check the spelling and the network."
    if status in (401, 403, 404):  # The Hub answers alike for a private repository and for none.
        advice = "Check the spelling. If it is private, log in with `hf auth login`, or set HF_TOKEN."
    if close:
        advice = f"Did you mean {close[0]!r}?"
    return f"{name.base!r} is not a folder, and could not be downloaded from the Hub ({cause}). {advice}"
