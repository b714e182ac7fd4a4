"""A released import path."""

from .course.exercises import check as check
