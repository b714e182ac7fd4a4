"""A released import path."""

from .course.exercises import print_verdict

check = print_verdict
