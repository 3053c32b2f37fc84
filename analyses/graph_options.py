"""The types of the options that the analyses of circuits share. Nothing here imports torch."""

from typing import Literal

Ablation = Literal["corrupt", "mean", "resample", "zero"]
MetricName = Literal["logit_difference", "probability_difference", "log_probability", "kl", "loss"]
