"""A released import path."""

from .course.experiments import *
