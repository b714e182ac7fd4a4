"""A released import path. The code is where this line points."""

from .engine.comparing import mean_divergence as mean_divergence
from .engine.reading import answer_logits as answer_logits
