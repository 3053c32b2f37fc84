"""The constants of each stage of `Rebuild`. As fields of the recipe, they are in a twin's manifest and its key."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RowSettings:
    """What the batches hold beside packed text."""

    bos_share: float = 0.5  # Of all rows, the share that begin with a BOS.
    opening_share: float = 0.5  # Of the rows of text up to `longest_opening`, the share that open a paragraph.
    longest_opening: int = 32
    sampled_share: float = 0.75  # Of the rows up to `longest_sample`, the share that the original writes itself.
    longest_sample: int = 128
    longest_cue: int = 1  # The most random tokens that a sample starts from.
    cue_context: int = 5  # The most tokens of text before those. Half of the samples have none.
    temperature: float = 1.0
    sampled_together: int = 36  # batches
    repeated_every: int = 4  # One in this many of the longer rows is random tokens that repeat, for induction.
    periods: tuple[int, int] = (8, 64)  # The shortest and the longest period of those.
    first_tokens: int = 4  # Rows of one token, for each dimension of the stream.
    early_positions: int = 8  # Their embeddings are longer than later ones', and every row shows them.
    early_weight: float = 6.0  # The nth token of a row weighs 1 + this / n in the loss, since prompts are short.


@dataclass(frozen=True)
class SinkSettings:
    """How the attention sink is found and rebuilt. Sizes of tokens are in units of the median σ."""

    massive: float = 4.0  # A first token that gets this large is a sink.
    outlier: float = 3.0  # So is another token that is this large, in more than the share `mostly` of those places.
    mostly: float = 0.9
    loud: float = 0.25  # A neuron writes the huge vector if its output at a sink is this share of a usual residual,
    selective: float = 5.0  # and its activation there is this many times its usual one.
    surveyed_one_in: int = 8  # first tokens
    for_means: int = 384  # first tokens
    for_constants: int = 128  # first tokens, once their content is gone
    for_spread: int = 6  # batches
    rewritten_one_in: int = 3  # Of the stream's directions, those that the first MLP rewrites at a sink.
    kept: float = 0.04  # The share of a sink's content that is left, for its own prediction.
    predicting_one_in: int = 12  # That prediction gets a neuron for this many dimensions of the stream.
    on: float = 8.0  # Pre-activations at which GELU, SiLU and ReLU are all linear, or all silent.
    off: float = -16.0
    margins: tuple[float, float] = (6.0, 12.0)  # Standard deviations by which erasing and predicting neurons are shut.
    #: Of the ridge regressions that erase a sink's token, restore it for the second attention, and predict from it.
    penalties: tuple[float, float, float] = (1e-4, 1e-2, 0.05)
    #: From a rotary model's classifier's log-odds to a pre-activation. It is large, so that few tokens are half
    #: flagged: such a token draws attention and keeps its content, which can ruin its row.
    sharpness: float = 100.0
    classifier_rows: tuple[int, ...] = (2, 4, 4, 8, 8, 8, 32, 32)  # A batch of rows of each length is added for it.
    rate: float = 10.0  # A factor on the learning rate of the sink's queries, keys and values, and of early positions.
    offset_rate: float = 3.0  # Another on its offsets, which make up for a token that is read at the wrong scale.


@dataclass(frozen=True)
class ReaderSettings:
    """The correction of each matrix that read a norm, and what replaces the norm."""

    probe_penalty: float = 0.03
    shift_penalty: float = 3e-3
    small_embedding: float = 0.25  # Embeddings under this share of the stream's size after one block are rescaled,
    most_rescaled: float = 4.0  # by at most this factor. One that was never trained may be near zero.
    curve_tokens: int = 128  # For fitting a tanh.
    clamp_reach: float = 3.0  # A clamp's limits, in standard deviations from each channel's mean.
    lost: float = 100.0  # A final state this many times too long has run away,
    most_lost: float = 0.05  # and no twin is made if more than this share of the tokens have.


@dataclass(frozen=True)
class WriterSettings:
    """The refit of the matrices that write the stream."""

    batches: int = 16  # Of the last training steps, beside those of the closed-form stage.
    penalty: float = 1.5  # Relative to the median variance, with as many tokens as features.
    runaway: float = 5.0  # A residual this many times the usual would decide a least-squares fit alone.


@dataclass(frozen=True)
class TemperatureSettings:
    """The neurons that do the final norm's work. See `rebuild/temperature.py` for s and u."""

    spread: float = 0.35  # The standard deviation of s,
    small: float = 0.1  # and of each u.
    probe_penalty: float = 0.3
    penalty: float = 3.0
    #: A factor on those neurons after distilling. Text has few predictions as sure as the end of a name, so the gain
    #: that suits it is too low for short prompts.
    sharper: float = 1.2
