"""A released import path."""

from .engine.comparing import mean_divergence as mean_divergence
from .engine.reading import answer_logits as answer_logits
