"""A released import path."""

from .views.charts import COLOURS as COLOURS
